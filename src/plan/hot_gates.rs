//! Keeps the gate rows of a ReLU model's hottest cold neurons in VRAM.
//!
//! A picked neuron's gate row is always read, and its other rows only if it fires. So a gate row is worth its VRAM down to
//! neurons that fire less often than any whole hot one. Only the direct lane can read it there, so these neurons come first in
//! their layer's list, which is that lane's end.

use super::budget::Planner;
use super::ranking::Ranking;
use super::rules::{HotSet, Rules, neuron_bytes};
use super::{GpuMemory, runs_whole_neurons};
use crate::model::DenseWeights;

/// The gate rows that are read for each neuron that fires. A predictor picks about twice as many as do.
const GATE_READS: f64 = 2.0;

/// The cold neurons of a layer whose gate rows are hot.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HotGates {
    pub neurons: usize,
    /// Their share of the firings of the layer's cold neurons, and so of a token's list.
    pub share: f64,
}

/// The rows that RAM gives for each firing of a neuron: with a hot gate, and without.
fn rows_a_firing(dense: &DenseWeights) -> (f64, f64) {
    let later_rows = if dense.up.is_some() { 2.0 } else { 1.0 };
    (later_rows, later_rows + GATE_READS)
}

impl HotGates {
    /// Each layer's, when the first `units` are hot. They give the direct lane no more than its share of the bytes.
    pub(super) fn for_each_layer(rules: &Rules, ranking: &Ranking, units: usize) -> Vec<Self> {
        let (least_count, direct) = (ranking.count_of(units) / GATE_READS, rules.mix.direct / rules.mix.total());
        let mut all = Vec::new();
        for (index, (layer, hot)) in rules.weights.layers.iter().zip(ranking.hot_neurons(units)).enumerate() {
            let (with_hot_gate, without) = layer.dense.as_ref().map_or((1.0, 1.0), rows_a_firing);
            let most_share = direct * without / (direct * without + (1.0 - direct) * with_hot_gate);
            let counts = &ranking.sorted_counts(index)[hot..];
            let (total, mut gates) = (counts.iter().copied().map(f64::from).sum::<f64>(), Self::default());
            for count in counts.iter().copied().map(f64::from) {
                if count <= least_count || gates.share + count / total > most_share {
                    break;
                }
                gates = Self { neurons: gates.neurons + 1, share: gates.share + count / total };
            }
            all.push(gates);
        }
        all
    }

    /// The share of a list's bytes that need not be read from RAM.
    pub(super) fn saved_share(self, dense: &DenseWeights) -> f64 {
        let (with_hot_gate, without) = rows_a_firing(dense);
        self.share * (without - with_hot_gate) / without
    }

    /// The share of a list's entries that gives the direct lane this share of its bytes.
    pub(super) fn direct_entries(self, byte_share: f64, dense: &DenseWeights) -> f64 {
        byte_share + (1.0 - byte_share) * self.saved_share(dense)
    }
}

impl Planner<'_> {
    /// The same plan with hot gates in the place of its coldest hot neurons, if the direct lane can read them. `hot` is the
    /// usual plan's.
    pub(super) fn with_hot_gates(&self, memory: &GpuMemory, budget: u64, hot: &HotSet) -> Option<(Self, HotSet)> {
        let Rules { weights, mix, pinned_limit, .. } = self.rules;
        let is_asked_otherwise = self.options.hot_ratio.is_some() || self.options.capture.is_some();
        if self.rules.predictor_bytes() == 0 || mix.direct == 0.0 || !memory.has_spare_binding || is_asked_otherwise {
            return None;
        }
        // Each layer's cold neurons must lie in one pinned place, so that they make one list.
        let layer_bytes =
            || weights.layers.iter().map(|it| neuron_bytes(it, it.dense.as_ref().map_or(0, |it| it.gate.rows)));
        if layer_bytes().sum::<usize>() > pinned_limit
            || layer_bytes().any(|bytes| bytes > self.rules.most_listed_bytes())
        {
            return None;
        }
        let layout = self.rules.lay_out(hot);
        let is_one_kernel =
            layout.units().all(|it| runs_whole_neurons(it.gate, it.up, it.down, memory.workgroup_bytes));
        if !is_one_kernel || layout.units().all(|units| units.is_hot()) {
            return None;
        }
        let mut planner = *self;
        planner.rules.has_hot_gates = true;
        let with_gates = planner.largest_hot_set(memory, budget).ok()?;
        (with_gates.products == self.rules.products().len()).then_some((planner, with_gates))
    }
}
