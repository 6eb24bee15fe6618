//! Every GPU buffer that is not a slab of weights.

use super::routes::{Resident, Route, Visit};
use super::{ALIGNMENT, Choice, Lane, Layout, Tier, Vector};
use crate::model::{CacheType, Description, Routing, Weights};

/// What the GPU is told of each pass: eight words, and a bit for each token.
pub(crate) const BATCH_BYTES: usize = 32 + super::MAX_CHUNK / 8;
/// The most parts that decoding cuts the context into.
pub(crate) const MAX_SPLITS: usize = 64;
/// The most partial sums that the rows of `down` are dealt into.
pub(crate) const MAX_SLICES: usize = 64;
/// One slot is filled while the other is read.
pub(crate) const SLOTS: usize = 2;
/// One is filled, one waits to be submitted, and one is read.
pub(crate) const STAGING_RING: usize = 3;
/// The most logits that the GPU lists for sampling.
pub(crate) const SHORTLIST_CAPACITY: usize = 511;
/// Rows of activations are padded to a multiple of this many values.
pub(crate) const PITCH: usize = 64;

/// A product's input. There are two, since a layer's input outlives attention's result and each run's hidden values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Stream,
    Hidden,
}

/// Hot and cold neurons add to separate buffers, so that their kernels can run at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Bank {
    Hot,
    Cold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    /// Every kernel's parameters.
    Parameters,
    /// Norms and biases.
    Vectors,
    /// A layer's keys and values.
    Cache(usize),
    Batch,
    Rotations,
    Residual,
    Queries,
    Attended,
    SplitWeights,
    Hidden,
    Values(Side),
    Planes(Side),
    Quants(Side),
    Scales(Side),
    /// A sketch's input.
    Rotated,
    /// A [`Choice`] for each layer.
    Choices,
    Mask,
    Lists,
    Partials(Bank),
    CpuSum,
    Tally(Bank),
    Energies,
    /// For each token, a [`Route`] for each of its experts, and one for the shared expert.
    Routes,
    /// A [`Resident`] for each layer and expert.
    Residents,
    /// A [`Visit`] for each expert.
    Visits,
    /// Each expert's tokens.
    Members,
    /// For each layer, the experts that a token brought in, and those that it left to the host.
    Misses,
    ExpertOutputs,
    SharedOutput,
    /// Slots for one token's experts, on a shelf that has none of its own.
    PassingExperts,
    Logits,
    Shortlist,
    /// Where cold weights stay while a kernel reads them.
    Slot(usize),
    /// Written by the host: the batch, its rotations and its embeddings.
    Inbox,
    /// Written by the host: the CPU lane's sum.
    SumInbox,
    /// Written by the host: cold weights.
    Staging(usize),
    /// Read by the host: the [`RESULTS`].
    Outbox,
    /// Read by the host: a layer's input and mask, its input and routes, or its visits.
    LaneOutbox,
}

/// What a pass leaves in the outbox, in this order.
pub(crate) const RESULTS: [Work; 6] =
    [Work::Logits, Work::Shortlist, Work::Tally(Bank::Hot), Work::Tally(Bank::Cold), Work::Energies, Work::Misses];

/// What tells the host which of a layer's units a token runs: its routes, or a mask.
pub(crate) fn selection_words(description: &Description) -> usize {
    description.routing.map_or(description.neurons / 32, |routing| routing.used * size_of::<Route>() / 4)
}

/// Bytes of one head's key, or value, at one position. The GPU reads them eight at a time.
pub(crate) fn cached_head_bytes(cache_type: CacheType, head_size: usize) -> usize {
    cache_type.head_bytes(head_size).next_multiple_of(8)
}

/// Bytes of keys and values in one layer.
pub(super) fn cache_bytes(description: &Description, cache_type: CacheType, context: usize) -> usize {
    context.saturating_mul(2 * description.kv_heads * cached_head_bytes(cache_type, description.head_size))
}

/// The most values in a token's row on each [`Side`].
pub(crate) fn widest(weights: &Weights, side: Side) -> usize {
    let description = &weights.description;
    let ranks = weights.layers.iter().filter_map(|layer| Some(layer.predictor.as_ref()?.reduce.rows));
    let mixture =
        description.routing.into_iter().flat_map(|it| [it.experts + 1, it.used * it.neurons.next_multiple_of(PITCH)]);
    match side {
        Side::Stream => description.width,
        Side::Hidden => ranks
            .chain(mixture)
            .fold(description.neurons.max(description.query_width()).max(description.width), usize::max),
    }
    .next_multiple_of(PITCH)
}

/// The buffers that grow with the `chunk` of a prompt.
pub(super) fn activations(weights: &Weights, chunk: usize) -> Vec<(Work, usize)> {
    let description = &weights.description;
    let (rotations, residual) = (4 * chunk * description.head_size, 4 * chunk * description.width);
    // Heads that have norms wait in the hidden buffer until they are whole.
    let has_head_norms = weights.layers.iter().any(|layer| layer.vectors.head_norms.is_some());
    let heads = if has_head_norms { description.qkv_width().next_multiple_of(PITCH) } else { 0 };
    let mut buffers = vec![
        (Work::Batch, BATCH_BYTES),
        (Work::Rotations, rotations),
        (Work::Residual, residual),
        (Work::Inbox, BATCH_BYTES + rotations + residual),
        (Work::Queries, 4 * chunk * description.query_width()),
        (Work::Attended, 4 * chunk.max(MAX_SPLITS) * description.query_width()),
        (Work::SplitWeights, 8 * MAX_SPLITS * description.heads),
        (Work::Hidden, 4 * chunk * widest(weights, Side::Hidden).max(heads)),
        (Work::Mask, chunk * description.neurons / 8),
    ];
    buffers.extend(weights.sketches.is_some().then_some((Work::Rotated, chunk * description.width)));
    if let Some(Routing { experts, used, .. }) = description.routing {
        buffers.extend([
            (Work::Routes, chunk * (used + 1) * size_of::<Route>()),
            (Work::Members, 4 * experts * chunk.next_multiple_of(4)),
            (Work::ExpertOutputs, used * residual),
        ]);
        buffers.extend((description.neurons > 0).then_some((Work::SharedOutput, residual)));
    }
    let rows = chunk * description.routing.map_or(1, |routing| routing.used);
    for side in [Side::Stream, Side::Hidden] {
        let values = widest(weights, side);
        buffers.extend([
            (Work::Values(side), 4 * chunk * values),
            (Work::Planes(side), 4 * values),
            (Work::Quants(side), values),
            (Work::Scales(side), (values / 4).max(4 * rows)),
        ]);
    }
    buffers
}

pub(super) fn buffers(
    weights: &Weights,
    layout: &Layout,
    layer_cache_bytes: usize,
    chunk: usize,
    slot_bytes: usize,
) -> Vec<(Work, usize)> {
    let description = &weights.description;
    let row = 4 * description.width;
    let logits = 4 * description.vocabulary.next_multiple_of(4);
    let tally = 8 * layout.units().map(|units| units.shares.len().max(1)).sum::<usize>().max(1).next_multiple_of(2);
    let shortlist = 8 * (1 + SHORTLIST_CAPACITY);
    let energies = 8 * description.layers.next_multiple_of(2);
    let misses = 8 * description.layers.next_multiple_of(2);
    let lists = 4 * (description.neurons + layout.layers.iter().map(|layer| layer.units.len()).max().unwrap_or(0));
    // No piece, and no slot's worth of units, takes more than 16 calls, even when it is staged in slices.
    let steps = layout.pieces().count() + layout.units().map(|it| 4 + it.place.bytes / slot_bytes).sum::<usize>();
    // A run of experts fills at least half of a slot.
    let shelves = layout.mixtures().flat_map(|mixture| &mixture.shelves);
    let steps = steps + shelves.map(|it| 2 + it.home.map_or(0, |home| 2 * home.bytes / slot_bytes)).sum::<usize>();
    let visits = description.routing.map_or(0, |routing| routing.experts * size_of::<Visit>());

    let mut buffers = activations(weights, chunk);
    buffers.extend([
        (Work::Parameters, 16 * steps * ALIGNMENT),
        (Work::Vectors, layout.vectors.last().map_or(0, Vector::end)),
        (Work::Logits, logits),
        (Work::Shortlist, shortlist),
        (Work::Tally(Bank::Hot), tally),
        (Work::Tally(Bank::Cold), tally),
        (Work::Energies, energies),
        (Work::Misses, misses),
        (Work::Outbox, logits + shortlist + 2 * tally + energies + misses),
        (Work::Choices, size_of::<Choice>() * description.layers.next_multiple_of(2)),
        (Work::Lists, lists),
        (Work::CpuSum, row),
        (Work::SumInbox, row),
        (Work::LaneOutbox, (row + 4 * selection_words(description)).max(visits)),
    ]);
    buffers.extend((0..description.layers).map(|layer| (Work::Cache(layer), layer_cache_bytes)));
    if layout.units().any(|units| units.by_neuron) {
        buffers.extend([Bank::Hot, Bank::Cold].map(|bank| (Work::Partials(bank), MAX_SLICES * row)));
    }

    if let Some(Routing { experts, used, .. }) = description.routing {
        buffers
            .extend([(Work::Residents, description.layers * experts * size_of::<Resident>()), (Work::Visits, visits)]);
        let passing = layout.mixtures().filter(|mixture| mixture.fill_share > 0).flat_map(|mixture| {
            let bare = mixture.shelves.iter().filter(|shelf| shelf.slots == 0);
            bare.map(|shelf| used.min(shelf.experts.len()) * mixture.rows.bytes())
        });
        buffers.extend(passing.max().map(|bytes| (Work::PassingExperts, bytes)));
    }

    let places = layout.pieces().map(|it| it.place).chain(layout.units().map(|it| it.place));
    let places = places.chain(layout.mixtures().flat_map(|mixture| mixture.homes()));
    if let Some(largest_cold) = places.filter(|it| it.tier != Tier::Vram).map(|it| it.bytes).max() {
        let bytes = slot_bytes.min(largest_cold);
        buffers.extend((0..SLOTS).map(|slot| (Work::Slot(slot), bytes)));
        let unpinned = layout.bytes_in(Tier::Host) + layout.bytes_in(Tier::Disk);
        if unpinned > 0 || layout.layers.iter().any(|layer| layer.uses(Lane::Staged)) {
            buffers.extend((0..STAGING_RING).map(|index| (Work::Staging(index), bytes)));
        }
    }
    buffers
}
