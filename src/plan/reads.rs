//! What one decoded token is expected to read, and how long that takes.

use super::lanes::LOST_TRIPS;
use super::moe::miss_rate;
use super::ranking::firing_counts;
use super::rules::Rules;
use super::{Lane, LayerLayout, Layout, Machine, Rates, Units};
use crate::model::LayerWeights;

/// A model's products against the probe's, which is one long matrix of the simplest format.
const VRAM_EFFICIENCY: f64 = 0.85;
/// What a kernel costs beside its bytes.
const KERNEL_SECONDS: f64 = 3.5e-6;
/// What the host's lanes lose on top of [`LOST_TRIPS`], in round trips: to mapped buffers, and to the staged lane's slices.
const MAPPING_TRIPS: f64 = 1.25;
const SLICE_TRIPS: f64 = 1.0;
/// A list is taken to be at least this long, so that rounding hides no lane.
const LEAST_ENTRIES: usize = 256;
/// Kernels in a layer, without and with a selector.
const LAYER_KERNELS: [f64; 2] = [9.0, 19.0];
const MIXTURE_KERNELS: f64 = 14.0;
/// The further kernels of a recurrent mixer, over attention's, and those of a shared expert.
const RECURRENT_KERNELS: f64 = 2.0;
const SHARED_EXPERT_KERNELS: f64 = 3.0;
/// The further kernels of a layer's two hyper-connections, and of its indexer.
const CONNECTION_KERNELS: f64 = 8.0;
const INDEXER_KERNELS: f64 = 4.0;
/// Those of the norms after two blocks, of latent attention, and of a layer's embedding.
const POST_NORM_KERNELS: f64 = 2.0;
const LATENT_KERNELS: f64 = 7.0;
const EMBEDDING_KERNELS: f64 = 6.0;
/// Neurons that a predictor picks for each that fires.
const PICKS_PER_FIRING: f64 = 1.6;
/// The share of neurons taken to fire when there are no counts.
const ASSUMED_FIRING: f64 = 0.15;

/// The bytes that a token is expected to read.
pub(super) struct Reads {
    pub hot: f64,
    /// The part of `hot` that another token would not share: its experts, and the neurons that it picks.
    pub hot_selected: f64,
    /// The cold bytes, by lane.
    pub cold: [f64; 3],
}

/// The parts of a token's time, in seconds.
#[derive(Clone, Copy)]
pub(super) struct Seconds {
    /// Reading the hot weights, or on the CPU back end all of them.
    pub hot: f64,
    pub kernels: f64,
    /// The slowest lane's.
    pub cold: f64,
}

impl Seconds {
    pub(super) fn total(self) -> f64 {
        self.hot + self.kernels + self.cold
    }
}

impl Reads {
    pub(super) fn new(rules: &Rules, layout: &Layout, machine: &Machine) -> Self {
        let mut reads = Self { hot: 0.0, hot_selected: 0.0, cold: [0.0; 3] };
        for matrix_shard in layout.matrix_shards() {
            let lane = matrix_shard.place.tier.lane().filter(|_| machine.gpu.is_some());
            *lane.map_or(&mut reads.hot, |lane| &mut reads.cold[lane as usize]) += matrix_shard.place.bytes as f64;
        }
        // Where the counts do not say how many tokens they cover, the hottest neuron fires for nearly all.
        let all_counts = rules.weights.layers.iter().filter_map(firing_counts).flatten();
        let tokens = f64::from(all_counts.fold(1.0, |most, &count| count.max(most)));
        let tokens = tokens.max(rules.weights.counted_tokens.unwrap_or(0) as f64);
        for (index, (weights, layer)) in rules.weights.layers.iter().zip(&layout.layers).enumerate() {
            let hot_neurons = layer.units.iter().filter(|it| it.is_hot()).map(Units::neurons).sum();
            let [hot_firing, cold_firing] = firing_shares(weights, hot_neurons, tokens);
            for units in &layer.units {
                let fired = if units.is_hot() { hot_firing } else { cold_firing };
                let picked = match layout.choices.get(index).filter(|_| !units.is_hot()) {
                    Some(choice) => f64::from(choice.picks) / (layer.spec.ffn.dense_size() - hot_neurons) as f64,
                    None if layer.predictor.is_some() => (PICKS_PER_FIRING * fired).min(1.0),
                    None => 1.0,
                };
                let gate_first = units.by_neuron && units.activation.is_relu();
                let gates = units.gate.bytes() as f64;
                let rest = (units.up.map_or(0, |up| up.bytes()) + units.down.bytes()) as f64;
                let bytes = picked * gates + if gate_first { fired } else { picked } * rest;
                reads.hot += if units.is_hot() { bytes } else { 0.0 };
                reads.hot_selected += if units.is_hot() && units.by_neuron { bytes } else { 0.0 };
                let entries = ((picked * units.neurons() as f64) as usize).max(LEAST_ENTRIES);
                for share in &units.shares {
                    let part = share.parts.of(entries).len() as f64 / entries as f64;
                    reads.cold[share.lane as usize] += bytes * part;
                }
                if let Some((_, hot_gates)) = units.hot_gates {
                    let saved = (picked * gates * hot_gates.share).min(reads.cold[Lane::Direct as usize]);
                    reads.cold[Lane::Direct as usize] -= saved;
                    reads.hot += saved;
                }
            }
        }
        for moe in layout.moe_layers() {
            let bytes = (moe.spec.top_k * moe.rows.bytes()) as f64;
            let missed = bytes * miss_rate(moe.spec, moe.slots() as f64 / moe.experts() as f64);
            reads.hot += bytes - missed;
            reads.hot_selected += bytes - missed;
            for lane in Lane::ALL {
                reads.cold[lane as usize] += missed * moe.share(lane);
            }
        }
        reads
    }

    pub(super) fn seconds(&self, rules: &Rules, layout: &Layout, machine: &Machine, rates: &Rates) -> Seconds {
        if machine.gpu.is_none() {
            return Seconds { hot: (self.hot + self.cold[Lane::Cpu as usize]) / rates.cpu, kernels: 0.0, cold: 0.0 };
        }
        // Cold products use a lane that the units may not.
        let alone = |lane| rates.direct.filter(|_| lane == Lane::Direct).map_or(rates.staged, |direct| direct.alone);
        let rate = |lane| Some(rules.mix.rate(lane)).filter(|&rate| rate > 0.0).unwrap_or(alone(lane));
        let host_delay =
            if rules.mix.direct > 0.0 { rates.host_delay() } else { (LOST_TRIPS + MAPPING_TRIPS) * rates.round_trip };
        let seconds = |lane: Lane| {
            let delay = match lane {
                Lane::Direct => 0.0,
                Lane::Cpu => host_delay,
                Lane::Staged => host_delay + SLICE_TRIPS * rates.round_trip,
            };
            let layers = layout.layers.iter().filter(|layer| layer.uses(lane));
            self.cold[lane as usize] / rate(lane) + layers.count() as f64 * delay
        };
        let kernels_in = |layer: &LayerLayout| match layer.moe {
            Some(_) => MIXTURE_KERNELS,
            None => LAYER_KERNELS[usize::from(layer.selects())],
        };
        let further_in = |layer: &LayerLayout| {
            f64::from(layer.spec.mixer.is_recurrent()) * RECURRENT_KERNELS
                + f64::from(layer.moe.is_some() && !layer.units.is_empty()) * SHARED_EXPERT_KERNELS
                + f64::from(layer.connections.is_some()) * CONNECTION_KERNELS
                + f64::from(layer.indexer.is_some()) * INDEXER_KERNELS
                + f64::from(layer.has_post_norms()) * POST_NORM_KERNELS
                + f64::from(layer.latent.is_some()) * LATENT_KERNELS
                + f64::from(layer.embedding.is_some()) * EMBEDDING_KERNELS
        };
        let kernels: f64 = layout.layers.iter().map(|layer| kernels_in(layer) + further_in(layer)).sum();
        let cold = Lane::ALL.map(seconds).into_iter().fold(0.0, f64::max);
        Seconds { hot: self.hot / (VRAM_EFFICIENCY * rates.vram), kernels: kernels * KERNEL_SECONDS, cold }
    }
}

/// The mean share of `tokens` for which a layer's `hot` neurons fire, and its others.
fn firing_shares(layer: &LayerWeights, hot: usize, tokens: f64) -> [f64; 2] {
    let Some(counts) = firing_counts(layer) else { return [ASSUMED_FIRING; 2] };
    let mut counts = counts.to_vec();
    if hot < counts.len() {
        counts.select_nth_unstable_by(hot, |a, b| b.total_cmp(a));
    }
    let (hot, cold) = counts.split_at(hot);
    // One count is added, so that a lane with units is never shown as idle.
    [hot, cold].map(|it| (1.0 + it.iter().copied().map(f64::from).sum::<f64>()) / (tokens * it.len().max(1) as f64))
}
