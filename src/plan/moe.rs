//! Where a layer's experts lie, and how many of them VRAM holds at a time.

use std::ops::Range;

use super::pace::decoded_bytes;
use super::placement::Placer;
use super::routes::{ABSENT, CacheEntry};
use super::rules::HotSet;
use super::{Band, GEMV_TOKENS, Lane, MAX_SEGMENTS, Place, Rates, RowLayout, Tier, Vector, WHOLE_SHARE, WeightMatrix};
use crate::model::{Expert, Matrix, MoeSpec, MoeVectors, MoeWeights, Weights};

/// An expert's bytes: each neuron's gate row and any up row side by side, then `down`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertRows {
    pub gate: RowLayout,
    pub up: Option<RowLayout>,
    pub down: RowLayout,
}

impl ExpertRows {
    pub(super) fn of(moe: &MoeWeights) -> Self {
        let Expert { gate, up, down } = &moe.experts[0];
        let row_bytes = |matrix: &Matrix| matrix.format.packed_bytes(matrix.columns);
        let layout = |matrix: &Matrix, start, stride| RowLayout {
            format: matrix.format,
            rows: matrix.rows,
            columns: matrix.columns,
            start,
            stride,
        };
        let stride = row_bytes(gate) + up.as_ref().map_or(0, row_bytes);
        Self {
            gate: layout(gate, 0, stride),
            up: up.as_ref().map(|up| layout(up, row_bytes(gate), stride)),
            down: layout(down, gate.rows * stride, row_bytes(down)),
        }
    }

    /// The floats of an expert's biases, if it has any: those of its gate, of its up and of its down rows.
    pub(crate) fn bias_floats(&self) -> usize {
        2 * self.gate.rows + self.down.rows
    }

    pub(crate) fn bytes(&self) -> usize {
        self.down.start + self.down.bytes()
    }
}

/// Neighbouring experts that fit one binding, with a cache of their own.
#[derive(Clone, Debug)]
pub(crate) struct ExpertShard {
    pub experts: Range<usize>,
    /// The number of slots in VRAM: 0, or at least as many as a token can use. The first experts start in them.
    pub slots: usize,
    /// The slots, if there are any. The CPU back end only counts as if it had them.
    pub cache: Option<Place>,
    /// All of the experts, unless the cache holds them for good.
    pub host_copy: Option<Place>,
}

#[derive(Clone, Debug)]
pub(crate) struct MoeLayout {
    pub spec: MoeSpec,
    /// Where this layer's experts start among the cache entries of all layers.
    pub first_cache_entry: usize,
    /// The experts' rows, then those of any guessed layer's experts, then any shared expert's.
    pub router: WeightMatrix,
    /// The next layer with a mixture, if its router runs on this one's input to guess the experts that it will miss. The router's
    /// bias and the adjustments then cover both layers too.
    pub guessed_layer: Option<usize>,
    pub vectors: MoeVectors<Vector>,
    pub rows: ExpertRows,
    /// The shards are of one size, but for the last.
    pub shards: Vec<ExpertShard>,
    /// What brings a decoded token's missed experts to the GPU.
    pub lane: Lane,
    /// That lane's part of the misses, out of [`WHOLE_SHARE`]. The CPU lane runs the rest.
    pub fill_share: usize,
}

impl MoeLayout {
    pub(crate) fn experts(&self) -> usize {
        self.spec.experts
    }

    /// The router's scores of experts, the guessed layer's included. Any shared expert's follows them.
    pub(crate) fn scored_experts(&self) -> usize {
        self.experts() * if self.guessed_layer.is_some() { 2 } else { 1 }
    }

    pub(crate) fn slots(&self) -> usize {
        self.shards.iter().map(|shard| shard.slots).sum()
    }

    pub(crate) fn can_miss(&self) -> bool {
        self.slots() < self.experts()
    }

    /// The share of a decoded token's misses that a lane takes.
    pub(crate) fn share(&self, lane: Lane) -> f64 {
        let part = |own: Lane, parts: usize| if own == lane && self.can_miss() { parts } else { 0 };
        (part(self.lane, self.fill_share) + part(Lane::Cpu, WHOLE_SHARE - self.fill_share)) as f64 / WHOLE_SHARE as f64
    }

    pub(crate) fn uses(&self, lane: Lane) -> bool {
        self.share(lane) > 0.0
    }

    /// How many tokens' experts the cache is sure to hold at once. It is a power of two.
    pub(crate) fn tokens_at_once(&self) -> usize {
        let can_miss = self.shards.iter().filter(|shard| shard.slots < shard.experts.len());
        let tokens = can_miss.map(|shard| shard.slots / self.spec.top_k.min(shard.experts.len())).min();
        1 << tokens.map_or(MAX_SEGMENTS, |tokens| tokens.clamp(1, GEMV_TOKENS)).ilog2()
    }

    pub(crate) fn is_on_disk(&self) -> bool {
        self.host_copies().any(|host_copy| host_copy.tier == Tier::Disk)
    }

    pub(crate) fn host_copies(&self) -> impl Iterator<Item = Place> {
        self.shards.iter().filter_map(|shard| shard.host_copy)
    }

    /// The cache as it is loaded.
    pub(crate) fn cache_entries(&self) -> impl Iterator<Item = CacheEntry> {
        let slots = self.shards.iter().flat_map(|it| (0..it.experts.len()).map(|slot| (slot, it.slots)));
        slots.map(|(slot, slots)| CacheEntry { slot: if slot < slots { slot as u32 } else { ABSENT }, heat: 0 })
    }
}

/// The share of a token's experts that are expected to miss a cache with `share` of them.
///
/// Uniform routing would miss `1 - share`. Real routing has favourites, and more so the smaller the part of the experts that a
/// token uses. The exponent follows the three models in docs/experts-and-disk.md.
pub(super) fn miss_rate(spec: MoeSpec, share: f64) -> f64 {
    const MOST_EXPONENT: f64 = 3.5;
    let exponent = (spec.experts as f64 / spec.top_k as f64).log2().clamp(1.0, MOST_EXPONENT);
    (1.0 - share.clamp(0.0, 1.0)).powf(exponent)
}

/// Whether a layer's GEMVs read for long enough that what they prefetch meanwhile outweighs the guessing.
pub(super) fn prefetching_pays(weights: &Weights, rates: Rates) -> bool {
    /// On an H200, prefetching gained nothing in layers that read for 8 and 14 µs: a read over the bus takes about as long to
    /// start as each of their GEMVs takes to run.
    const LEAST_SECONDS: f64 = 25e-6;
    let top_k = weights.config.most_top_k();
    let bytes: usize = weights.layers.iter().map(|layer| decoded_bytes(layer, top_k)).sum();
    bytes as f64 / rates.vram >= LEAST_SECONDS * weights.config.moe_layers().count() as f64
}

/// Gives the first `whole` layers all their experts, as far as the `slots` go, and deals the rest evenly. A layer has
/// room for all of a token's experts, or for none.
pub(super) fn deal_slots(
    slots: usize,
    layers: usize,
    whole: usize,
    MoeSpec { experts, top_k, .. }: MoeSpec,
) -> Vec<usize> {
    let whole = whole.min(slots / experts);
    let (slots, others) = (slots - whole * experts, layers - whole);
    let served = others.min(slots / top_k);
    let share = |layer: usize| if layer < served { slots / served + usize::from(layer < slots % served) } else { 0 };
    std::iter::repeat_n(experts, whole).chain((0..others).map(|layer| share(layer).min(experts))).collect()
}

fn bands(experts: &[Expert]) -> Vec<Band> {
    let band = |matrices: &[&Matrix]| Band {
        parts: matrices.iter().map(|&it| (it.clone(), 0..it.columns)).collect(),
        rows: 0..matrices[0].rows,
        order: None,
        verbatim: false,
    };
    let of_expert = |it: &Expert| [band(&[&it.gate].into_iter().chain(&it.up).collect::<Vec<_>>()), band(&[&it.down])];
    experts.iter().flat_map(of_expert).collect()
}

impl Placer<'_> {
    /// The next layer with a mixture, if its router is to run beside that of `layer`. Its guesses must have something to fetch.
    fn guessed_layer(&self, layer: usize, hot: &HotSet) -> Option<usize> {
        let (rules, layers) = (self.rules, &self.rules.weights.layers);
        let next = (layer + 1..layers.len()).find(|&next| layers[next].moe.is_some())?;
        let [own, other] = [layer, next].map(|layer| {
            let vectors = &layers[layer].vectors.moe;
            (vectors.router_bias.is_some(), vectors.adjustments.is_some())
        });
        let moe = layers[next].moe.as_ref()?;
        let (experts, bytes) = (moe.experts.len(), moe.experts.len() * ExpertRows::of(moe).bytes());
        let is_on_disk = rules.spills && self.experts_placed >= hot.layers_in_ram * experts;
        // The layer's own experts are pinned first.
        let is_direct = rules.mix.staged == 0.0 && 2 * bytes <= self.pinned_for_experts;
        let is_prefetched = rules.prefetches && is_direct && bytes <= rules.binding_limit;
        let can_stack = own == other && self.hot_products_left > 0;
        let is_of_use = hot.slots[next] < experts && (is_on_disk || is_prefetched);
        (rules.guesses_experts && can_stack && is_of_use).then_some(next)
    }

    /// Places a layer's router, with the rows and the vectors of any `guessed` layer's after its own.
    fn router(&mut self, layer: usize, guessed: Option<usize>, vectors: &mut MoeVectors<Vector>) -> WeightMatrix {
        let layers = &self.rules.weights.layers;
        let moe = |layer: usize| layers[layer].moe.as_ref().expect("the layer has a mixture");
        let mut matrices = vec![&moe(layer).router];
        if let Some(next) = guessed {
            matrices.push(&moe(next).router);
            let next = &layers[next].vectors.moe;
            for (own, next) in
                [(&mut vectors.router_bias, &next.router_bias), (&mut vectors.adjustments, &next.adjustments)]
            {
                if let (Some(own), Some(next)) = (own, next) {
                    *own = self.vector([&own.values[..], next].concat().into());
                }
            }
        }
        matrices.extend(&moe(layer).shared_gate);
        self.product(&matrices, &None)
    }

    pub(super) fn moe(&mut self, layer: usize, spec: MoeSpec, vectors: &MoeVectors<Vector>, hot: &HotSet) -> MoeLayout {
        let rules = *self.rules;
        let moe = rules.weights.layers[layer].moe.as_ref().expect("the layer has a mixture");
        let (rows, all, slots) = (ExpertRows::of(moe), moe.experts.len(), hot.slots[layer]);
        let (guessed_layer, mut vectors) = (self.guessed_layer(layer, hot), vectors.clone());
        let router = self.router(layer, guessed_layer, &mut vectors);
        let on_gpu = rules.hot_tier == Tier::Vram;
        let tier = if rules.spills && self.experts_placed >= hot.layers_in_ram * all {
            Tier::Disk
        } else if slots < all && self.pinned_for_experts >= all * rows.bytes() {
            self.pinned_for_experts -= all * rows.bytes();
            Tier::Pinned
        } else {
            Tier::Host
        };

        let size = all.div_ceil(all.div_ceil(rules.binding_limit / rows.bytes()));
        // A shard needs room for all of a token's experts, so a few slots go to the first shards alone.
        let served = if slots < all { slots / spec.top_k.min(size) } else { all };
        let shard = |first: usize| {
            let experts = first..all.min(first + size);
            let own = &moe.experts[experts.clone()];
            let slots = if served < all.div_ceil(size) {
                if first / size < served { own.len().min(slots / served) } else { 0 }
            } else {
                Some(slots * own.len() / all).filter(|&slots| slots >= spec.top_k.min(own.len())).unwrap_or(0)
            };
            let cache = match slots {
                1.. if tier == Tier::Pinned && slots < own.len() => Some(self.place_lendable(bands(&own[..slots]))),
                1.. if on_gpu => Some(self.place(Tier::Vram, bands(&own[..slots]))),
                _ => None,
            };
            let host_copy = (!on_gpu || slots < own.len()).then(|| self.place(tier, bands(own)));
            ExpertShard { experts, slots, cache, host_copy }
        };
        let shards = (0..all).step_by(size).map(shard).collect();

        // Two lanes that share the bus take turns by layer.
        let mix = if tier == Tier::Disk { rules.disk_mix } else { rules.mix };
        let is_direct = tier == Tier::Pinned && mix.direct > 0.0 && (mix.staged == 0.0 || layer.is_multiple_of(2));
        let fill_share = ((1.0 - mix.cpu / mix.total()) * WHOLE_SHARE as f64).round() as usize;
        let lane = if is_direct { Lane::Direct } else { Lane::Staged };
        let first_cache_entry = self.experts_placed;
        self.experts_placed += all;
        MoeLayout { spec, first_cache_entry, router, guessed_layer, vectors, rows, shards, lane, fill_share }
    }
}
