//! The cache in RAM that weights on disk pass through.

use super::ExpertRows;
use super::layout::RUN_NEURONS;
use super::rules::neuron_bytes;
use crate::model::Weights;

/// Neurons are seldom used twice running, so most of the RAM holds the hottest for good. Experts have all of it.
const NEURON_CACHE_SHARE: usize = 16;
/// The most bytes of neurons that are computed together, while the next ones are read.
const STEP_BYTES: usize = 4 << 20;

/// A layer whose experts are on disk loses the direct lane, which costs about as much as reading a fifth of them from there. So
/// where RAM is only a little short, each such layer lacks this share of its experts, as a divisor, and the others lack none.
const UNCACHED_SHARE: usize = 5;

/// How many of so many `layers` keep their experts, of `layer_bytes`, in so much `room` for good.
pub(super) fn layers_in_ram(layers: usize, layer_bytes: usize, room: usize) -> usize {
    let lacking = (layers * layer_bytes).saturating_sub(room);
    layers.saturating_sub((UNCACHED_SHARE * lacking).div_ceil(layer_bytes.max(1)).max(1))
}

/// The bytes of an item in the cache's index: a slot's number and a heat.
const INDEX_BYTES: usize = 12;

/// An *item* is an expert or a neuron.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DiskCache {
    /// The bytes of the largest item.
    pub slot_bytes: usize,
    /// There are slots for at least two steps.
    pub slots: usize,
    /// The items that are used at once. More than one are gathered side by side.
    pub step: usize,
    /// The bytes of the index that finds any of the model's items.
    index_bytes: usize,
}

impl DiskCache {
    /// A cache for so much `room` in RAM, which even the smallest cache may exceed. `None` if every token needs every weight.
    pub(super) fn new(weights: &Weights, room: usize) -> Option<Self> {
        let layers = weights.layers.iter();
        if weights.has_experts() {
            let slot_bytes = layers.filter_map(|it| Some(ExpertRows::of(it.moe.as_ref()?).bytes())).max()?;
            let experts: usize = weights.config.moe_layers().map(|moe| moe.experts).sum();
            let slots = (room.saturating_sub(INDEX_BYTES * experts) / slot_bytes).min(experts).max(2);
            return Some(Self { slot_bytes, slots, step: 1, index_bytes: INDEX_BYTES * experts });
        }
        let slot_bytes = layers.map(|layer| neuron_bytes(layer, 1)).max().filter(|_| weights.is_by_neuron())?;
        let slots = (room / NEURON_CACHE_SHARE / slot_bytes).max(2 * RUN_NEURONS);
        let step = (slots / 4).min(STEP_BYTES / slot_bytes).max(RUN_NEURONS);
        Some(Self {
            slot_bytes,
            slots,
            step,
            index_bytes: INDEX_BYTES * weights.dense_blocks().map(|dense| dense.gate.rows).sum::<usize>(),
        })
    }

    pub(crate) fn gathered_bytes(&self) -> usize {
        if self.step > 1 { self.step * self.slot_bytes } else { 0 }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.slots * self.slot_bytes + self.gathered_bytes() + self.index_bytes
    }
}
