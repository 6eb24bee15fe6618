//! How much work one submission may hold. A driver's watchdog resets a GPU that is busy with one for about 2 s.

use super::budget::{MAX_CHUNK, SHORT_CHUNK};
use super::{GpuMemory, MAX_SEGMENTS, Rates};
use crate::model::{LayerWeights, Matrix, Weights};

/// The time that a submission should take, which leaves room for a GPU that is hot or shared.
const TARGET_SECONDS: f64 = 0.25;
/// The longest submission that is risked before a prompt runs a token at a time.
const MOST_SECONDS: f64 = 1.0;
/// The tokens in a tile of a product. Fewer take as long.
const TILE: usize = 64;
/// The multiply-adds of a product that take as long as one unit of attention's work.
const ATTENTION_COST: f64 = 8.0;

/// Limits from the machine's remembered rates, so that a run repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pace {
    /// The most tokens of a prompt that pass through a layer at once.
    pub chunk: usize,
    /// The most sequences that a GPU's buffers have room for in one pass.
    pub segments: usize,
    /// The most tokens × positions × query width in one layer's attention.
    pub attention_work: usize,
    /// The most layers of a decoded token in one submission.
    pub decoded_layers: usize,
    /// A submission ends once it may read this many bytes from RAM.
    pub bus_bytes: usize,
}

impl Pace {
    /// For a GPU that has not been timed, and for the CPU, whose caches suit such a chunk.
    pub(crate) const UNMEASURED: Self = Self {
        chunk: 128,
        segments: MAX_SEGMENTS,
        attention_work: 1 << 35,
        decoded_layers: usize::MAX,
        bus_bytes: 512 << 20,
    };

    pub(super) fn longest_chunk(weights: &Weights, memory: &GpuMemory) -> usize {
        if weights.has_experts() && memory.has_spare_binding { MAX_CHUNK } else { SHORT_CHUNK }
    }

    /// `cache_bytes` are those of one layer's keys and values.
    pub(super) fn new(weights: &Weights, cache_bytes: usize, memory: &GpuMemory, rates: Option<Rates>) -> Self {
        let Some((rates, multiply_adds)) = rates.and_then(|rates| Some((rates, rates.multiply_adds?.gpu))) else {
            return if memory.shared_with_cpu {
                Self::UNMEASURED
            } else {
                Self { chunk: Self::longest_chunk(weights, memory), ..Self::UNMEASURED }
            };
        };
        let top_k = weights.config.moe_layers().map(|moe| moe.top_k).max().unwrap_or(0);
        let chunk_seconds = |tokens| {
            let most = weights.layers.iter().map(|layer| chunk_multiply_adds(layer, top_k, tokens)).max();
            most.unwrap_or(0) as f64 / multiply_adds
        };
        let mut chunk = Self::longest_chunk(weights, memory);
        while chunk > TILE && chunk_seconds(chunk) > TARGET_SECONDS {
            chunk /= 2;
        }
        if chunk_seconds(chunk) > MOST_SECONDS {
            chunk = 1;
        }

        let layer_bytes = weights.layers.iter().map(|layer| decoded_bytes(layer, top_k)).max().unwrap_or(0);
        let in_time = |per_second: f64| (TARGET_SECONDS * per_second) as usize;
        let bus_bytes = rates.direct.map_or(usize::MAX, |direct| in_time(direct.beside_cpu));
        Self {
            chunk,
            segments: MAX_SEGMENTS,
            attention_work: Self::UNMEASURED.attention_work.min(in_time(multiply_adds / ATTENTION_COST)),
            decoded_layers: (in_time(rates.vram) / layer_bytes.saturating_add(cache_bytes).max(1)).max(1),
            bus_bytes: Self::UNMEASURED.bus_bytes.min(bus_bytes),
        }
    }

    /// The most tokens that run at once after `position` others. Attention makes chunks shrink as the context grows.
    pub(crate) fn chunk_at(&self, position: usize, query_width: usize) -> usize {
        let affordable = self.attention_work / ((position + self.chunk) * query_width);
        self.chunk.min(1 << affordable.max(1).ilog2())
    }
}

fn chunk_multiply_adds(layer: &LayerWeights, top_k: usize, tokens: usize) -> usize {
    let size = |matrix: &Matrix| matrix.rows * matrix.columns;
    let mut total = tokens * layer.shared_matrices().map(size).sum::<usize>();
    if let Some(moe) = &layer.moe {
        // Each expert may leave a tile nearly empty.
        let rows = tokens * top_k + TILE * moe.experts.len();
        total += rows * layer.expert_matrices().map(size).sum::<usize>();
    }
    total
}

fn decoded_bytes(layer: &LayerWeights, top_k: usize) -> usize {
    let shared: usize = layer.shared_matrices().map(Matrix::packed_bytes).sum();
    shared + top_k * layer.expert_matrices().map(Matrix::packed_bytes).sum::<usize>()
}
