//! How much work one submission may hold. A driver's watchdog resets a GPU that is busy with one for about 2 s.

use super::{GpuMemory, MAX_SEGMENTS, Rates};
use crate::model::{LayerWeights, Matrix, Weights};

/// The usual tokens in a chunk of a dense model's prompt, and of a mixture's, where each expert gets only a few of them.
pub(crate) const SHORT_CHUNK: usize = 512;
const MIXTURE_CHUNK: usize = 2048;
/// The most tokens in any chunk.
pub(crate) const MAX_CHUNK: usize = 4096;
/// A chunk grows until its arithmetic takes so many times as long as its weights take to cross the bus. Only
/// part of that arithmetic can run beside an upload.
const PAYING_RATIO: f64 = 4.0;
/// The most seconds of arithmetic in a chunk that has grown. A cancel waits for the pass to end.
const LONGEST_PASS_SECONDS: f64 = 2.0;
/// The time that a submission should take, which leaves room for a GPU that is hot or shared.
const TARGET_SECONDS: f64 = 0.25;
/// The longest submission that is risked before a prompt runs a token at a time.
const MOST_SECONDS: f64 = 1.0;
/// The tokens in a tile of a product. Fewer take as long.
const TILE: usize = 64;
/// The multiply-adds of a product that take as long as one unit of attention's work: usually, and at worst, which is where
/// only the products have matrix units.
const ATTENTION_COST: f64 = 8.0;
const WORST_ATTENTION_COST: f64 = 64.0;
/// The attention's work that a card with matrix units is trusted with before it is timed. It is 0.55 TFLOP.
const MATRIX_ATTENTION_WORK: usize = 1 << 37;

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

    pub(super) fn usual_chunk(weights: &Weights, memory: &GpuMemory) -> usize {
        let chunk = if weights.has_experts() && memory.has_spare_binding { MIXTURE_CHUNK } else { SHORT_CHUNK };
        // An MTP head is one layer, so its speed on a prompt matters less than the VRAM that it takes from its model.
        if weights.is_mtp_head() { chunk / 4 } else { chunk }
    }

    /// `cache_bytes` are those of one layer's keys and values.
    pub(super) fn new(weights: &Weights, cache_bytes: usize, memory: &GpuMemory, rates: Option<Rates>) -> Self {
        let Some((rates, multiply_adds)) = rates.and_then(|rates| Some((rates, rates.multiply_adds?.gpu))) else {
            return Self::untimed(weights, memory);
        };
        let top_k = weights.config.most_top_k();
        let chunk_seconds = |tokens| layer_seconds(weights, tokens, multiply_adds).fold(0.0, f64::max);
        let mut chunk = Self::usual_chunk(weights, memory);
        while chunk > TILE && chunk_seconds(chunk) > TARGET_SECONDS {
            chunk /= 2;
        }
        if chunk_seconds(chunk) > MOST_SECONDS {
            chunk = 1;
        }

        let layer_bytes = weights.layers.iter().map(|layer| decoded_bytes(layer, top_k)).max().unwrap_or(0);
        let in_time = |per_second: f64| (TARGET_SECONDS * per_second) as usize;
        let [least_work, most_work] = [WORST_ATTENTION_COST, ATTENTION_COST].map(|cost| in_time(multiply_adds / cost));
        let bus_bytes = rates.direct.map_or(usize::MAX, |direct| in_time(direct.beside_cpu));
        Self {
            chunk,
            segments: MAX_SEGMENTS,
            attention_work: Self::UNMEASURED.attention_work.clamp(least_work, most_work),
            decoded_layers: (in_time(rates.vram) / layer_bytes.saturating_add(cache_bytes).max(1)).max(1),
            bus_bytes: Self::UNMEASURED.bus_bytes.min(bus_bytes),
        }
    }

    fn untimed(weights: &Weights, memory: &GpuMemory) -> Self {
        if memory.shared_with_cpu {
            return Self::UNMEASURED;
        }
        let attention_work =
            if memory.has_matrix_units { MATRIX_ATTENTION_WORK } else { Self::UNMEASURED.attention_work };
        Self { chunk: Self::usual_chunk(weights, memory), attention_work, ..Self::UNMEASURED }
    }

    /// The chunk beside whose arithmetic `cold_bytes` take little time to cross the bus, as far as a pass stays short.
    /// `None` if the GPU's arithmetic has not been timed.
    pub(super) fn paying_chunk(weights: &Weights, rates: Rates, cold_bytes: usize) -> Option<usize> {
        let multiply_adds = rates.multiply_adds?.gpu;
        let seconds = |tokens| layer_seconds(weights, tokens, multiply_adds);
        let is_short = |tokens| {
            seconds(tokens).sum::<f64>() <= LONGEST_PASS_SECONDS && seconds(tokens).all(|it| it <= TARGET_SECONDS)
        };
        let pays = |tokens| seconds(tokens).sum::<f64>() >= PAYING_RATIO * cold_bytes as f64 / rates.upload();
        let mut chunk = SHORT_CHUNK;
        while chunk < MAX_CHUNK && !pays(chunk) && is_short(2 * chunk) {
            chunk *= 2;
        }
        Some(chunk)
    }

    /// The most tokens that run at once after `position` others. Attention makes chunks shrink as the context grows.
    pub(crate) fn chunk_at(&self, position: usize, query_width: usize) -> usize {
        let mut chunk = self.chunk;
        while chunk > 1 && chunk * (position + chunk) * query_width > self.attention_work {
            chunk = chunk.next_power_of_two() / 2;
        }
        chunk
    }
}

/// The time of each layer's products for a chunk of so many `tokens`, at so many `multiply_adds` a second.
fn layer_seconds(weights: &Weights, tokens: usize, multiply_adds: f64) -> impl Iterator<Item = f64> {
    let top_k = weights.config.most_top_k();
    weights.layers.iter().map(move |layer| chunk_multiply_adds(layer, top_k, tokens) as f64 / multiply_adds)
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

/// The weights that a decoded token reads of a layer.
pub(super) fn decoded_bytes(layer: &LayerWeights, top_k: usize) -> usize {
    let shared: usize = layer.shared_matrices().map(Matrix::packed_bytes).sum();
    shared + top_k * layer.expert_matrices().map(Matrix::packed_bytes).sum::<usize>()
}
