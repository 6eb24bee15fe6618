//! VRAM that the cache of experts lends to a long chunk of a prompt.
//!
//! A dispatch cannot read one range of a buffer and write another, so each borrowed buffer is a slab that holds nothing but the
//! slots of some expert shards. The chunk brings those shards' experts from RAM like any others, and refills the slots at its end.

use super::placement::Placer;
use super::{Band, BufferId, InputSlot, Layout, Place, Tier};

/// The buffers that are borrowed. They are a mixture's largest, and no later pass reads what they hold.
pub(super) const LENDABLE: [BufferId; 4] =
    [BufferId::Queries, BufferId::Hidden, BufferId::Values(InputSlot::Hidden), BufferId::Attended];

/// The start of a slab, which stands in for a buffer of the workspace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loan {
    pub buffer: BufferId,
    pub place: Place,
}

impl Placer<'_> {
    /// The slab of the first loan that still lacks bytes, if any does.
    fn unmet_loan(&mut self) -> Option<usize> {
        if let Some(Loan { place, .. }) = self.loans.last()
            && self.slabs[place.slab].bytes < place.bytes
        {
            return Some(place.slab);
        }
        let next = self.loans.len();
        let bytes = self.rules.loan_bytes.get(next).copied().filter(|&bytes| bytes > 0)?;
        let slab = self.new_slab(Tier::Vram);
        self.loans.push(Loan { buffer: LENDABLE[next], place: Place { tier: Tier::Vram, slab, offset: 0, bytes } });
        Some(slab)
    }

    /// Places the slots of an expert shard that a kernel can refill from its host copy.
    pub(super) fn place_lendable(&mut self, bands: Vec<Band>) -> Place {
        match self.unmet_loan() {
            Some(slab) => self.append(slab, bands),
            None => self.place(Tier::Vram, bands),
        }
    }
}

impl Layout {
    /// Whether a long chunk overwrites a place.
    pub(crate) fn lends(&self, place: Place) -> bool {
        self.loans.iter().any(|loan| loan.place.slab == place.slab)
    }

    /// Whether every lendable buffer has its loan, in a slab of at most `buffer_limit` bytes, and half of the cache is left.
    pub(super) fn affords_its_loans(&self, buffer_limit: usize) -> bool {
        let is_met = |loan: &Loan| (loan.place.bytes..=buffer_limit).contains(&self.slabs[loan.place.slab].bytes);
        let caches = || self.moe_layers().flat_map(|moe| &moe.shards).filter_map(|shard| shard.cache);
        let lent: usize = caches().filter(|&cache| self.lends(cache)).map(|cache| cache.bytes).sum();
        let all: usize = caches().map(|cache| cache.bytes).sum();
        self.loans.len() == LENDABLE.len() && self.loans.iter().all(is_met) && 2 * lent <= all
    }
}
