//! Where a layer's experts lie, and how many of them VRAM holds at a time.

use std::ops::Range;

use super::placement::Placer;
use super::routes::{ABSENT, CacheEntry};
use super::{Band, GEMV_TOKENS, Lane, MAX_SEGMENTS, Place, RowLayout, Tier, Vector, WHOLE_SHARE, WeightMatrix};
use crate::model::{Expert, Matrix, MoeSpec, MoeVectors, MoeWeights};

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
    /// The experts' rows, then any shared expert's.
    pub router: WeightMatrix,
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

    pub(crate) fn host_copies(&self) -> impl Iterator<Item = Place> {
        self.shards.iter().filter_map(|shard| shard.host_copy)
    }

    /// The cache as it is loaded.
    pub(crate) fn cache_entries(&self) -> impl Iterator<Item = CacheEntry> {
        let slots = self.shards.iter().flat_map(|it| (0..it.experts.len()).map(|slot| (slot, it.slots)));
        slots.map(|(slot, slots)| CacheEntry { slot: if slot < slots { slot as u32 } else { ABSENT }, heat: 0 })
    }
}

/// The share of a token's experts that miss a cache with `share` of them. It lies between the two models in
/// docs/experts-and-disk.md.
pub(super) fn miss_rate(share: f64) -> f64 {
    (1.0 - share.clamp(0.0, 1.0)).powi(3)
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
    pub(super) fn moe(
        &mut self,
        layer: usize,
        moe: &MoeWeights,
        spec: MoeSpec,
        vectors: &MoeVectors<Vector>,
        slots: usize,
    ) -> MoeLayout {
        let (rules, rows, all) = (*self.rules, ExpertRows::of(moe), moe.experts.len());
        let router = self.product(&[&moe.router].into_iter().chain(&moe.shared_gate).collect::<Vec<_>>(), &None);
        let on_gpu = rules.hot_tier == Tier::Vram;
        let tier = if rules.spills {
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
            let cache = (on_gpu && slots > 0).then(|| self.place(Tier::Vram, bands(&own[..slots])));
            let host_copy = (!on_gpu || slots < own.len()).then(|| self.place(tier, bands(own)));
            ExpertShard { experts, slots, cache, host_copy }
        };
        let shards = (0..all).step_by(size).map(shard).collect();

        // Two lanes that share the bus take turns by layer.
        let is_direct =
            tier == Tier::Pinned && rules.mix.direct > 0.0 && (rules.mix.staged == 0.0 || layer.is_multiple_of(2));
        let fill_share = ((1.0 - rules.mix.cpu / rules.mix.total()) * WHOLE_SHARE as f64).round() as usize;
        let lane = if is_direct { Lane::Direct } else { Lane::Staged };
        let first_cache_entry = self.experts_placed;
        self.experts_placed += all;
        MoeLayout { spec, first_cache_entry, router, vectors: vectors.clone(), rows, shards, lane, fill_share }
    }
}
