//! The order in which units become hot, across all layers at once.

use std::sync::Arc;

use super::moe::deal_slots;
use crate::model::{DenseWeights, Down, LayerWeights, MoeSpec, Weights};

pub(super) struct Ranking {
    /// The layer of each unit, hottest first.
    layer_of_unit: Vec<u32>,
    /// The neurons in a unit of each layer.
    unit_neurons: Vec<usize>,
    /// Each layer's neurons, hottest first, if there are counts to go by.
    hottest_first: Vec<Option<Vec<u32>>>,
    /// The counts of those neurons, in that order.
    sorted_counts: Vec<Vec<f32>>,
    /// The layers that have experts. A slot for each expert follows the other units, which every token needs.
    moe_layers: Vec<(usize, MoeSpec)>,
}

/// The neurons in a unit: `down` can be cut only between its blocks, unless it is stored by neuron.
pub(super) fn unit_neurons(dense: &DenseWeights) -> usize {
    match &dense.down {
        Down::ByOutput(down) => down.format.cut_columns(),
        Down::ByNeuron(_) => 1,
    }
}

/// Counts matter only where neurons are skipped.
pub(super) fn firing_counts(layer: &LayerWeights) -> Option<&[f32]> {
    let dense = layer.dense.as_ref()?;
    dense.firing_counts.as_deref().filter(|_| matches!(dense.down, Down::ByNeuron(_)))
}

impl Ranking {
    pub(super) fn new(weights: &Weights) -> Self {
        let unit_neurons: Vec<_> =
            weights.layers.iter().map(|layer| layer.dense.as_ref().map_or(1, unit_neurons)).collect();
        let specs = &weights.config.layers;
        let mut units = Vec::new();
        let (mut hottest_first, mut sorted_counts) = (Vec::new(), Vec::new());
        for (index, layer) in weights.layers.iter().enumerate() {
            let counts = firing_counts(layer);
            let order = counts.map(|counts| {
                let mut order: Vec<u32> = (0..counts.len() as u32).collect();
                order.sort_by(|&a, &b| counts[b as usize].total_cmp(&counts[a as usize]));
                order
            });
            let sorted = match counts.zip(order.as_ref()) {
                Some((counts, order)) => order.iter().map(|&neuron| counts[neuron as usize]).collect(),
                None => vec![0.0; specs[index].ffn.dense_size()],
            };
            for (rank, count) in sorted.iter().enumerate().step_by(unit_neurons[index]) {
                // The bits of a count rise with it. Ties go round the layers, so that each keeps a like share.
                units.push((!count.abs().to_bits(), rank as u32, index as u32));
            }
            hottest_first.push(order);
            sorted_counts.push(sorted);
        }
        units.sort_unstable();
        Self {
            layer_of_unit: units.into_iter().map(|(.., layer)| layer).collect(),
            unit_neurons,
            hottest_first,
            sorted_counts,
            moe_layers: specs.iter().enumerate().filter_map(|(index, spec)| Some((index, spec.ffn.moe()?))).collect(),
        }
    }

    pub(super) fn units(&self) -> usize {
        self.layer_of_unit.len() + self.moe_layers.iter().map(|(_, moe)| moe.experts).sum::<usize>()
    }

    /// The slots for each layer's experts, when the first `units` are hot. A model's mixtures are all of one shape.
    pub(super) fn slots(&self, units: usize, whole_layers: usize) -> Vec<usize> {
        let mut each_layer = vec![0; self.unit_neurons.len()];
        if let Some(&(_, moe)) = self.moe_layers.first() {
            let slots = units.saturating_sub(self.layer_of_unit.len());
            for (&(layer, _), slots) in
                self.moe_layers.iter().zip(deal_slots(slots, self.moe_layers.len(), whole_layers, moe))
            {
                each_layer[layer] = slots;
            }
        }
        each_layer
    }

    /// Where the units that follow the `first` ones run out of `room`, if each takes its layer's `unit_bytes`.
    pub(super) fn end_of_room(&self, first: usize, mut room: usize, unit_bytes: &[usize]) -> usize {
        let fits = |layer: &&u32| room.checked_sub(unit_bytes[**layer as usize]).inspect(|left| room = *left).is_some();
        first + self.layer_of_unit[first..].iter().take_while(fits).count()
    }

    /// The hot neurons of each layer, when the first `units` are hot.
    pub(super) fn hot_neurons(&self, units: usize) -> Vec<usize> {
        let mut neurons = vec![0; self.unit_neurons.len()];
        for &layer in self.layer_of_unit.iter().take(units) {
            neurons[layer as usize] += self.unit_neurons[layer as usize];
        }
        neurons
    }

    /// How often the first neuron fired that is cold when the first `units` are hot, or 0 if there is none.
    pub(super) fn count_of(&self, units: usize) -> f64 {
        let Some(&layer) = self.layer_of_unit.get(units) else { return 0.0 };
        self.sorted_counts[layer as usize][self.hot_neurons(units)[layer as usize]].into()
    }

    /// How often each of a layer's neurons fired, the hottest first.
    pub(super) fn sorted_counts(&self, layer: usize) -> &[f32] {
        &self.sorted_counts[layer]
    }

    pub(super) fn hottest_first(&self, layer: usize) -> Option<Arc<[u32]>> {
        self.hottest_first[layer].as_deref().map(Arc::from)
    }

    /// A layer's `hot` neurons, then so many with hot `gates`, then the others that are `loaded`, then those on disk. Each
    /// kind keeps the file's order, which reads quickest.
    pub(super) fn order(&self, layer: usize, hot: usize, gates: usize, loaded: usize) -> Option<Arc<[u32]>> {
        let mut order = self.hottest_first[layer].clone()?;
        for kind in [0..hot, hot..hot + gates, hot + gates..loaded, loaded..order.len()] {
            order[kind].sort_unstable();
        }
        Some(order.into())
    }
}
