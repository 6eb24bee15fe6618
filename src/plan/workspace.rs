//! Every GPU buffer that is not a slab of weights.

use std::collections::BTreeMap;

use super::{CacheLayout, Guessing, Layout};
use crate::model::Weights;

/// No back end takes more segments in a batch, or gives the logits of more rows at once.
pub(crate) const MAX_SEGMENTS: usize = 32;
/// The most tokens that a GEMV multiplies by one read of its weights.
pub(crate) const GEMV_TOKENS: usize = 8;
/// What the GPU is told of each pass: four words, five more for each segment, and twelve for each row.
pub(crate) const BATCH_BYTES: usize = 16 + 20 * MAX_SEGMENTS + 48 * super::MAX_CHUNK;
/// The most rows of a pass that holds guesses.
pub(crate) const MAX_TREE_ROWS: usize = u128::BITS as usize;
/// The most parts that decoding cuts the context into.
pub(crate) const MAX_SPLITS: usize = 64;
/// The most partial sums that the rows of `down` are dealt into.
pub(crate) const MAX_SLICES: usize = 64;
/// Slots for cold weights in VRAM: one is filled while the other is read.
pub(crate) const SLOTS: usize = 2;
/// Staging buffers: one is filled, one waits to be submitted, and one is read.
pub(crate) const STAGING_RING: usize = 3;
/// The most logits that the GPU lists for sampling.
pub(crate) const TOP_K_CAPACITY: usize = 511;
/// Rows of activations are padded to a multiple of this many values.
pub(crate) const PITCH: usize = 64;

/// A product's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum InputSlot {
    /// A block's normalised input, which outlives attention's result and each run's hidden values.
    Stream,
    /// The input of any later product in a block.
    Hidden,
    /// A predictor's input, for a few tokens. It has buffers of its own, so making it need not wait for the norm.
    Predictor,
}

/// Hot and cold neurons add to separate buffers, so that their kernels can run at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Accumulator {
    Hot,
    Cold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum BufferId {
    /// Every kernel's parameters.
    Parameters,
    /// Norms and biases.
    Vectors,
    /// A layer's keys and values, its recurrent states, or a further [`CachePart`](super::CachePart).
    Cache(usize),
    /// A recurrent layer's projected rows of guesses, which are kept until it is known how many were right.
    Guessed(usize),
    /// One layer's part of a page, on its way to another page of the same buffer.
    PageCopy,
    Batch,
    /// Each segment's pages in one pool.
    PageTable(usize),
    Rotations,
    /// In a model with several streams, it holds only the output that has yet to join them.
    Residual,
    Streams,
    /// The product of a hyper-connection's `down` and `inject`, which is kept until the block's output joins the streams.
    LowRank,
    /// What each token reads of the table of n-grams, or of the layers' embeddings.
    TableRows,
    /// The projection of each token's embedding, with a part for each layer.
    LayerProjections,
    /// Latent attention's queries, before they are mapped into the latent's space.
    LatentQueries,
    /// A row for each token and head of latent attention: the part of its query that does not turn, and later its value.
    HeadRows,
    /// Routes, expert batches and token ids that send every token to each head's own matrix.
    HeadRoutes,
    HeadBatches,
    HeadTokenIds,
    /// The indexer's score of each block, and the best blocks of each span of those, for some of a batch's tokens.
    BlockScores,
    BlockCandidates,
    /// The places in the cache of the positions that each token sees in sparse attention.
    VisibleSlots,
    /// What an MTP head projects to its residual stream.
    MtpInput,
    /// A mixer's queries, and later in the layer each token's output from each of its experts.
    Queries,
    Attended,
    SplitWeights,
    Hidden,
    Values(InputSlot),
    Planes(InputSlot),
    Quants(InputSlot),
    Scales(InputSlot),
    /// A sketch's input.
    Rotated,
    /// A [`Choice`](super::Choice) for each layer.
    Choices,
    Mask,
    Lists,
    /// The partial sums of the hot neurons.
    HotPartials,
    /// The partial sums of the GPU's cold lanes. Layers take buffers 0 and 1 in turn.
    ColdPartials(usize),
    CpuSum,
    Counters(Accumulator),
    Energies,
    /// Each token's routes, as [`route_pitch`](super::routes::route_pitch) lays them out.
    Routes,
    /// The number of a guessed expert, and then as much of it as has been prefetched. Mixtures take turns at two of these.
    Prefetched(usize),
    /// A cache entry for each expert of each layer that has any.
    CacheEntries,
    /// An expert batch for each expert.
    ExpertBatches,
    /// Each expert's tokens.
    TokenIds,
    /// For each layer, the experts that a pass brought in, and those that it left to the host.
    Misses,
    /// A block's output that is not added straight to the residual stream, such as a shared expert's.
    BlockOutput,
    /// The routed experts' output, in a layer where it has a norm of its own.
    RoutedOutput,
    /// Slots for one token's experts, in an expert shard that has none of its own.
    PassingExperts,
    Logits,
    TopK,
    /// Where cold weights stay while a kernel reads them.
    Slot(usize),
    /// Written by the host: the batch, its page tables, its rotations and its embeddings.
    BatchUpload,
    /// Written by the host: the CPU lane's sum.
    CpuSumUpload,
    /// Written by the host: part of a page that comes back from RAM.
    PageUpload,
    /// Written by the host: cold weights.
    Staging(usize),
    /// Read by the host: the results of a pass.
    ReadBack,
    /// Read by the host: a layer's input and mask, its input and routes, or its expert batches.
    LaneReadBack,
}

/// The buffers that a forward pass needs, with their sizes in bytes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Workspace(BTreeMap<BufferId, usize>);

impl Workspace {
    /// Blocks take turns at a buffer, so it is as large as the most that any of them needs.
    pub(crate) fn need(&mut self, buffer: BufferId, bytes: usize) {
        let size = self.0.entry(buffer).or_default();
        *size = bytes.max(*size);
    }

    pub(super) fn resize(&mut self, buffer: BufferId, bytes: usize) {
        self.0.insert(buffer, bytes);
    }

    /// Makes room in `whole` for the `parts`, side by side.
    pub(crate) fn need_copies_of(&mut self, whole: BufferId, parts: &[BufferId]) {
        // No allocation is empty, and each is a multiple of 16 bytes.
        self.need(whole, parts.iter().map(|&part| self.bytes(part).max(1).next_multiple_of(16)).sum());
    }

    /// 0 for a buffer that is not needed.
    pub(crate) fn bytes(&self, buffer: BufferId) -> usize {
        self.0.get(&buffer).copied().unwrap_or(0)
    }

    pub(crate) fn buffers(&self) -> impl Iterator<Item = (BufferId, usize)> {
        self.0.iter().map(|(&buffer, &bytes)| (buffer, bytes))
    }
}

/// What the sizes of a workspace follow from.
pub(crate) struct WorkspaceShape<'a> {
    pub weights: &'a Weights,
    pub layout: &'a Layout,
    pub cache: &'a CacheLayout,
    /// The most tokens in a pass.
    pub chunk: usize,
    /// The most sequences in a pass.
    pub segments: usize,
    /// The most bytes that move to the GPU in one step.
    pub slot_bytes: usize,
    /// The most neurons of a dense block that run at once.
    pub most_neurons: usize,
    /// Whether kernels may fetch a guessed expert before it is chosen.
    pub prefetches: bool,
    pub guessing: &'a Guessing,
}

/// How the planner asks the GPU back end what it needs. Each block declares that beside the code that records it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkspaceRules {
    /// Only the buffers that grow with the numbers of tokens and of sequences in a pass.
    pub activations: fn(weights: &Weights, chunk: usize, segments: usize, most_neurons: usize) -> Workspace,
    pub all: fn(&WorkspaceShape) -> Workspace,
}
