//! Fits the chunk of a prompt to the VRAM budget.

use super::budget::Planner;
use super::loans::LENDABLE;
use super::ranking::unit_neurons;
use super::rules::HotSet;
use super::{GEMV_TOKENS, GpuMemory, Layout, Pace, SHORT_CHUNK, Workspace};
use crate::model::DenseWeights;

/// The share of the budget, as its divisor, that a dense model's chunk may take when it is longer than usual.
const LONG_DENSE_SHARE: usize = 32;

impl Planner<'_> {
    /// Gives a prompt's chunk a sixteenth of the budget. Room for several sequences may cost a quarter as much again.
    /// There is always room for a GEMV's rows, since a short chunk runs as one.
    pub(super) fn pace_within(&self, pace: Pace, budget: usize, binding_limit: usize) -> Pace {
        let bytes = |chunk: usize, segments: usize| total_bytes(&self.activations(chunk, segments), binding_limit);
        let (for_chunk, for_all) = (budget / 16, budget / 16 + budget / 64);
        let mut chunk = 1 << pace.chunk.ilog2();
        while chunk > 1 && (bytes(chunk, 1) > for_chunk || bytes(chunk, GEMV_TOKENS) > for_all) {
            chunk /= 2;
        }
        let mut segments = pace.segments;
        while segments > GEMV_TOKENS && bytes(chunk, segments) > for_all {
            segments /= 2;
        }
        let chunk = chunk.min(self.context);
        Pace { chunk, segments: segments.min(chunk), ..pace }
    }

    /// The same plan with a longer chunk, where the bus would otherwise hold up a prompt. `hot` is the usual plan's.
    pub(super) fn with_longer_chunk(&self, memory: &GpuMemory, budget: u64, hot: &HotSet) -> Option<(Self, HotSet)> {
        let (weights, layout) = (self.rules.weights, self.rules.lay_out(hot));
        // Where neurons can be skipped, the hot ones are worth more than a quicker prompt.
        if !memory.has_spare_binding || self.options.capture.is_some() || layout.units().any(|units| units.by_neuron) {
            return None;
        }
        let paying = Pace::paying_chunk(weights, self.machine.rates?, bytes_over_the_bus(&layout))?;
        let limit = usize::try_from(budget).unwrap_or(usize::MAX);
        let query_width = weights.config.most_query_width();
        let mut chunk = Pace { chunk: paying.min(self.context), ..self.pace }.chunk_at(0, query_width);
        while chunk > SHORT_CHUNK && chunk >= self.pace.chunk {
            let longer = if weights.has_experts() { self.borrowing(chunk, limit) } else { self.owning(chunk, limit) };
            if let Some(longer) = longer
                && longer.cache(chunk).check_bindings(self.rules.binding_limit).is_ok()
                && let Ok(smaller) = longer.largest_hot_set(memory, budget)
                && (!weights.has_experts() || longer.rules.lay_out(&smaller).affords_its_loans(memory.buffer_limit))
            {
                return Some((longer, smaller));
            }
            chunk = chunk.next_power_of_two() / 2;
        }
        None
    }

    /// A dense model's planner for a long `chunk`, if its buffers take few hot weights' place. To keep them small, at
    /// most a quarter of a layer's neurons run at once.
    fn owning(&self, chunk: usize, budget: usize) -> Option<Self> {
        let quarter = |dense: &DenseWeights| dense.gate.rows.div_ceil(4).next_multiple_of(unit_neurons(dense));
        let mut longer = *self;
        longer.pace.chunk = chunk;
        longer.rules.most_neurons = self.rules.weights.dense_blocks().map(quarter).max()?;
        let bytes = self.bytes_with_windows(&longer.activations(chunk, self.pace.segments), chunk);
        (bytes <= budget / LONG_DENSE_SHARE).then_some(longer)
    }

    /// A mixture's planner for a long `chunk`, if what it cannot borrow fits in a chunk's usual share.
    fn borrowing(&self, chunk: usize, budget: usize) -> Option<Self> {
        let [short, long] = [SHORT_CHUNK, chunk].map(|chunk| self.activations(chunk, self.pace.segments));
        let saved: usize = LENDABLE.iter().map(|&buffer| long.bytes(buffer) - short.bytes(buffer)).sum();
        if self.bytes_with_windows(&long, chunk) - saved > budget / 16 {
            return None;
        }
        let mut longer = *self;
        longer.pace.chunk = chunk;
        longer.rules.loan_bytes = LENDABLE.map(|buffer| long.bytes(buffer));
        Some(longer)
    }

    fn activations(&self, chunk: usize, segments: usize) -> Workspace {
        (self.machine.workspace_rules.activations)(
            self.rules.weights,
            chunk,
            segments.min(chunk),
            self.rules.most_neurons,
        )
    }

    /// The bytes of a long chunk's `activations`, and of the further room that it needs behind sliding windows.
    fn bytes_with_windows(&self, activations: &Workspace, chunk: usize) -> usize {
        let windows = self.cache(chunk).bytes().saturating_sub(self.cache(self.pace.chunk).bytes());
        total_bytes(activations, self.rules.binding_limit).saturating_add(windows)
    }
}

/// `usize::MAX` if a buffer outgrows a binding.
fn total_bytes(workspace: &Workspace, binding_limit: usize) -> usize {
    let sizes = || workspace.buffers().map(|(_, bytes)| bytes);
    if sizes().all(|bytes| bytes <= binding_limit) { sizes().sum() } else { usize::MAX }
}

/// The weights that a long chunk brings to the GPU. A cached expert's host copy stays where it is.
fn bytes_over_the_bus(layout: &Layout) -> usize {
    let cold: usize = layout.cold_places().map(|place| place.bytes).sum();
    let shards = layout.moe_layers().flat_map(|moe| &moe.shards).filter(|shard| shard.host_copy.is_some());
    cold - shards.filter_map(|shard| shard.cache).map(|cache| cache.bytes).sum::<usize>()
}
