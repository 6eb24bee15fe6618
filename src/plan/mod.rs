//! Budgets and placement. Planning is a pure function, and the plan lists every buffer.

mod allowance;
mod budget;
mod chunks;
mod costs;
mod disk;
mod drafting;
mod fetch;
mod hand_over;
mod hot_gates;
mod lanes;
mod layout;
mod loans;
mod machine;
mod moe;
mod options;
mod pace;
mod pages;
mod placement;
mod ranking;
mod reads;
mod replies;
pub(crate) mod routes;
mod rules;
mod summary;
#[cfg(test)]
mod tests;
mod workspace;

pub(crate) use budget::{DEFAULT_CONTEXT, MAX_CONTEXT, kl_curve, prefers_cpu};
pub(crate) use costs::{PassCosts, most_tentative_rows};
pub(crate) use disk::DiskCache;
pub(crate) use drafting::{USUAL_HIT_RATE, best_size, plan};
pub(crate) use fetch::{Choice, CurvePoint, Thinning};
pub(crate) use hand_over::HandOver;
pub(crate) use hot_gates::HotGates;
pub(crate) use lanes::{Parts, Share, WHOLE_SHARE};
pub(crate) use layout::{
    ALIGNMENT, Band, ConnectionLayout, HeadLayout, IndexerLayout, LatentLayout, LayerEmbeddingLayout, LayerLayout,
    Layout, MatrixShard, MtpStreamsLayout, NgramLayout, Place, PredictorLayout, RowLayout, SketchLayout, Slab, Tier,
    Units, Vector, WeightMatrix, runs_whole_neurons,
};
pub(crate) use loans::Loan;
pub(crate) use machine::{DirectRates, GpuMemory, HostHeap, Machine, MultiplyAdds, Rates};
pub(crate) use moe::{ExpertRows, ExpertShard, MoeLayout};
pub use options::Lane;
pub(crate) use options::{Capture, DeviceChoice, Drafter, Guessing, MAX_THREADS, Options, SideBySide};
pub(crate) use pace::{MAX_CHUNK, Pace, SHORT_CHUNK};
pub(crate) use pages::{
    CacheLayout, CachePart, CacheSizes, PAGE_TOKENS, POOLS, PoolSize, STATE_POOL, blocks_in_page, cached_head_bytes,
    ngram_history_places, open_block_floats, open_block_places,
};
pub(crate) use summary::Summary;
pub(crate) use workspace::{
    Accumulator, BATCH_BYTES, BufferId, GEMV_TOKENS, InputSlot, MAX_SEGMENTS, MAX_SLICES, MAX_SPLITS, MAX_TREE_ROWS,
    PITCH, SLOTS, STAGING_RING, TOP_K_CAPACITY, Workspace, WorkspaceRules, WorkspaceShape,
};

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub layout: Layout,
    pub cache: CacheLayout,
    /// It is empty on the CPU back end.
    pub workspace: Workspace,
    /// The size of each of the loader's two upload buffers, which it frees before the workspace is made.
    pub upload_bytes: usize,
    /// Its chunk is the one that the workspace has room for.
    pub pace: Pace,
    /// Whether the host's lanes meet the GPU in shared memory, and not through mapped buffers.
    pub exchange: bool,
    /// `None` if the machine has not been timed.
    pub hand_over: Option<HandOver>,
    pub costs: PassCosts,
    /// What was asked for, without what cannot run.
    pub guessing: Guessing,
    /// The plan of `guessing`'s drafter, until that is loaded. The summary counts it.
    pub drafter: Option<Box<Plan>>,
    pub summary: Summary,
}
