//! What the planner holds fixed while it searches, and the sizes that follow from that.

use std::sync::Arc;

use super::lanes::LaneMix;
use super::layout::RUN_NEURONS;
use super::loans::LENDABLE;
use super::ranking::unit_neurons;
use super::{ALIGNMENT, DiskCache, ExpertRows, HotGates, Tier, WHOLE_SHARE};
use crate::model::sketch::Sketches;
use crate::model::{DenseWeights, Down, HyperConnection, LatentWeights, LayerWeights, Matrix, Predictor, Weights};

/// What does not change while the planner tries one hot set after another.
#[derive(Clone, Copy)]
pub(super) struct Rules<'a> {
    pub weights: &'a Weights,
    pub predictors: bool,
    /// Whether the output head is loaded.
    pub head: bool,
    /// The sketches, if they are used.
    pub sketches: Option<&'a Sketches>,
    /// Whether hot neurons are sketched too.
    pub trial: bool,
    pub mix: LaneMix,
    /// The lanes of experts that come from disk, which are never pinned.
    pub disk_mix: LaneMix,
    /// Whether a mixture may guess the next one's experts.
    pub guesses_experts: bool,
    /// Whether kernels fetch a guessed expert from pinned RAM before it is chosen.
    pub prefetches: bool,
    /// Whether some cold neurons have [`HotGates`].
    pub has_hot_gates: bool,
    /// `Host` on the CPU back end.
    pub hot_tier: Tier,
    pub binding_limit: usize,
    pub buffer_limit: usize,
    pub pinned_limit: usize,
    /// The most bytes that move to the GPU in one step.
    pub slot_bytes: usize,
    /// The most neurons in one place. Fewer than a layer's make a long chunk's buffers smaller.
    pub most_neurons: usize,
    /// RAM is short, so the experts are on disk, or some of the neurons.
    pub spills: bool,
    /// RAM is short, so this many layers keep all their experts in VRAM, and need none in RAM.
    pub whole_layers: usize,
    /// The bytes that a long chunk borrows for each of [`LENDABLE`].
    pub loan_bytes: [usize; LENDABLE.len()],
}

/// What stays in VRAM, and what on disk.
pub(super) struct HotSet {
    /// How many of the products, in the order in which they are placed.
    pub products: usize,
    /// The number of hot neurons in each layer.
    pub neurons: Vec<usize>,
    /// Each layer's, or none at all.
    pub gates: Vec<HotGates>,
    /// The number of slots for each layer's experts.
    pub slots: Vec<usize>,
    /// Each layer's neurons that are not on disk, the hot ones included.
    pub loaded: Vec<usize>,
    pub disk_cache: Option<DiskCache>,
    /// How many of the first mixtures keep all their experts in RAM, though later ones read theirs from disk.
    pub layers_in_ram: usize,
    /// The order of each layer's neurons, if it is not the file's.
    pub orders: Vec<Option<Arc<[u32]>>>,
}

/// The bytes that `neurons` of a layer take.
pub(super) fn neuron_bytes(layer: &LayerWeights, neurons: usize) -> usize {
    layer.dense.as_ref().map_or(0, |dense| dense_bytes(dense, neurons))
}

pub(super) fn dense_bytes(dense: &DenseWeights, neurons: usize) -> usize {
    let row = |matrix: &Matrix| matrix.format.packed_bytes(matrix.columns);
    let down = match &dense.down {
        Down::ByOutput(down) => down.rows * down.format.packed_bytes(neurons),
        Down::ByNeuron(down) => neurons * row(down),
    };
    neurons * (row(&dense.gate) + dense.up.as_ref().map_or(0, row)) + down
}

/// The bytes of one of a layer's experts, or 0 if it has none.
pub(super) fn expert_bytes(layer: &LayerWeights) -> usize {
    layer.moe.as_ref().map_or(0, |moe| ExpertRows::of(moe).bytes())
}

/// The greatest `n` up to `most` that `fits`, given that 0 does.
pub(super) fn greatest(most: usize, mut fits: impl FnMut(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = high - (high - low) / 2;
        if fits(middle) { low = middle } else { high = middle - 1 }
    }
    low
}

impl<'a> Rules<'a> {
    pub(super) fn for_cpu(weights: &'a Weights, predictors: bool) -> Self {
        let on_cpu = LaneMix { cpu: 1.0, ..LaneMix::default() };
        Self {
            weights,
            predictors,
            head: true,
            sketches: None,
            trial: false,
            mix: on_cpu,
            disk_mix: on_cpu,
            guesses_experts: true,
            prefetches: false,
            has_hot_gates: false,
            hot_tier: Tier::Host,
            binding_limit: usize::MAX,
            buffer_limit: usize::MAX,
            pinned_limit: 0,
            slot_bytes: usize::MAX,
            most_neurons: usize::MAX,
            spills: false,
            whole_layers: 0,
            loan_bytes: [0; LENDABLE.len()],
        }
    }

    pub(super) fn predictor(&self, layer: &'a LayerWeights) -> Option<&'a Predictor> {
        layer.predictor().filter(|_| self.predictors)
    }

    /// The projection of each stream and what merges them, in an MTP head that has several.
    pub(super) fn mtp_streams(&self) -> Option<(&'a Matrix, &'a HyperConnection)> {
        self.weights.mtp_input.as_ref()?.stream_projection.as_ref().zip(self.weights.output_connection.as_ref())
    }

    /// The matrices of each product, in the order in which they are placed.
    pub(super) fn products(&self) -> Vec<Vec<&'a Matrix>> {
        let mut products = Vec::from_iter(self.weights.mtp_input.as_ref().map(|input| vec![&input.projection]));
        if let Some((projection, connection)) = self.mtp_streams() {
            products.push(vec![projection]);
            products.extend(connection.products());
        }
        products.extend(self.weights.layer_embeddings.iter().map(|it| vec![&it.projection]));
        for layer in &self.weights.layers {
            products.extend(layer.ngrams.iter().map(|it| vec![&it.key, &it.value]));
            products.extend(layer.connections.iter().flatten().flat_map(HyperConnection::products));
            products.extend(layer.indexer.iter().map(|it| vec![&it.query, &it.key]));
            products.extend([layer.projections.iter().collect(), layer.attention_output.iter().collect()]);
            products.extend(layer.latent.iter().flat_map(LatentWeights::products));
            products.extend(layer.layer_embedding.iter().flat_map(|it| [vec![&it.gate], vec![&it.output]]));
            products.extend(self.predictor(layer).into_iter().flat_map(|it| [vec![&it.reduce], vec![&it.expand]]));
            products.extend(layer.moe.iter().map(|it| [&it.router].into_iter().chain(&it.shared_gate).collect()));
        }
        if self.head {
            products.extend(self.weights.output_connection.iter().flat_map(HyperConnection::products));
            products.push(vec![&self.weights.output]);
        }
        products
    }

    pub(super) fn predictor_bytes(&self) -> usize {
        let predictors = self.weights.layers.iter().filter_map(|layer| self.predictor(layer));
        predictors.map(|it| it.reduce.packed_bytes() + it.expand.packed_bytes()).sum()
    }

    /// The bytes of the sketches of a layer with so many `hot` neurons.
    pub(super) fn sketch_bytes(&self, layer: usize, hot: usize) -> usize {
        let records = self.sketches.map(|sketches| &sketches.layers[layer].records);
        records.map_or(0, |records| (records.rows - hot) * records.format.file_bytes(records.columns))
    }

    /// The most bytes in a place of cold neurons that are stored by neuron. The smallest share of its list must still
    /// fit in a slot.
    pub(super) fn most_listed_bytes(&self) -> usize {
        self.binding_limit.min(self.slot_bytes.saturating_mul(WHOLE_SHARE / 4))
    }

    /// The largest thing that cannot be cut further.
    pub(super) fn indivisible_bytes(&self) -> usize {
        let pairs = self.products().into_iter().flatten().map(|it| 2 * it.format.packed_bytes(it.columns));
        let run = |dense: &DenseWeights| dense_bytes(dense, unit_neurons(dense).max(RUN_NEURONS).min(dense.gate.rows));
        let runs = self.weights.dense_blocks().map(run).chain(self.weights.layers.iter().map(expert_bytes));
        let latents = self.weights.layers.iter().filter_map(|layer| layer.latent.as_ref());
        let by_head =
            latents.flat_map(|it| [&it.key_up, &it.value_up]).map(|heads| heads.len() * heads[0].packed_bytes());
        pairs.chain(runs).chain(by_head).max().unwrap_or(0).next_multiple_of(ALIGNMENT)
    }
}
