//! The recurrent states of a hybrid model: those that open sequences advance, and those that are saved.
//!
//! A state sums up a whole text and cannot be cut back. So a sequence can go on only from where one was saved.

use super::pool::Effects;
use super::tree::NodeId;
use super::types::Transfer;
use crate::plan::{PoolSize, STATE_POOL};

/// The end of some tokens of a cached text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Point {
    /// The node that holds the last of them.
    pub node: NodeId,
    /// Their number, from the start of the text. It is not 0.
    pub length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// A page of [`STATE_POOL`].
    Page(u32),
    Swapped(u32),
}

#[derive(Clone, Copy, Debug)]
struct Saved {
    point: Point,
    place: Place,
    /// Whether it was asked for. Otherwise a sequence left it behind, and takes it back when it goes on.
    is_checkpoint: bool,
    last_used: u64,
}

/// There are at most a few dozen states, so they are searched one by one.
pub(super) struct States {
    size: PoolSize,
    /// The pages of the open sequences.
    open: Vec<u32>,
    /// No two have the same point.
    saved: Vec<Saved>,
    clock: u64,
}

impl States {
    pub(super) fn new(size: PoolSize) -> Self {
        let saved = Vec::with_capacity(size.pages + size.swap_slots);
        Self { size, open: Vec::with_capacity(size.pages), saved, clock: 0 }
    }

    /// Whether another sequence can be opened.
    pub(super) fn has_room(&self) -> bool {
        self.open.len() < self.size.pages
    }

    /// Where states are saved.
    pub(super) fn points(&self) -> impl Iterator<Item = Point> {
        self.saved.iter().map(|saved| saved.point)
    }

    /// Takes a page for a sequence, and fills it with the state that is saved at `from`. With none, the sequence is empty.
    ///
    /// Unless the text `is_own`, its state is neither taken away nor counted as used. It might be a stranger's guess, which
    /// either would confirm.
    pub(super) fn open(&mut self, from: Option<Point>, is_own: bool, effects: &mut Effects) -> u32 {
        let source = from.map(|point| self.saved[self.find(point).expect("a sequence opens where a state is saved")]);
        let page = match source {
            Some(Saved { place: Place::Page(page), is_checkpoint: false, .. }) if is_own => page,
            _ => {
                if let Some(point) = from.filter(|_| is_own) {
                    self.touch(point);
                }
                // If the source is evicted here, the page that it gives up is the one that is taken, and needs no copy.
                self.vacant_page().unwrap_or_else(|| self.evict(from, effects))
            }
        };
        match source.map(|source| source.place) {
            Some(Place::Page(from)) if from != page => {
                effects.transfers.push(Transfer::Copy { pool: STATE_POOL, from, to: page });
            }
            Some(Place::Swapped(slot)) => effects.transfers.push(Transfer::SwapIn { pool: STATE_POOL, slot, page }),
            Some(Place::Page(_)) | None => {}
        }
        if let Some(source) = source.filter(|source| is_own && !source.is_checkpoint) {
            self.discard(source.point, effects);
        }
        self.open.push(page);
        page
    }

    /// Takes back a sequence's page. Its state stays there as that of `point`, if one is given.
    pub(super) fn close(&mut self, page: u32, point: Option<Point>) {
        self.open.retain(|&open| open != page);
        if let Some(point) = point.filter(|&point| self.find(point).is_none()) {
            self.saved.push(Saved { point, place: Place::Page(page), is_checkpoint: false, last_used: 0 });
            self.touch(point);
        }
    }

    /// Saves a copy of an open sequence's `page` as the state of `point`, unless open sequences have every place.
    pub(super) fn save(&mut self, page: u32, point: Point, effects: &mut Effects) {
        let vacant = self.vacant_page().map(Place::Page).or_else(|| self.vacant_slot().map(Place::Swapped));
        let Some(place) = vacant.or_else(|| self.discard(self.least_recent(|_| true)?.point, effects)) else { return };
        effects.transfers.push(match place {
            Place::Page(to) => Transfer::Copy { pool: STATE_POOL, from: page, to },
            Place::Swapped(slot) => Transfer::SwapOut { pool: STATE_POOL, page, slot },
        });
        self.saved.push(Saved { point, place, is_checkpoint: true, last_used: 0 });
        self.touch(point);
    }

    /// Makes a saved state a checkpoint that has just been used.
    pub(super) fn renew(&mut self, point: Point) {
        if let Some(index) = self.find(point) {
            self.saved[index].is_checkpoint = true;
            self.touch(point);
        }
    }

    /// Gives the state at `point` to an `heir` that holds the same tokens, unless that has one there.
    pub(super) fn hand_over(&mut self, point: Point, heir: NodeId, effects: &mut Effects) {
        let inherited = Point { node: heir, ..point };
        let Some(index) = self.find(point).filter(|_| point != inherited) else { return };
        match self.find(inherited) {
            Some(own) => {
                self.saved[own].is_checkpoint |= self.saved[index].is_checkpoint;
                self.saved.swap_remove(index);
            }
            None => self.saved[index].point = inherited,
        }
        effects.dropped.push(point.node);
    }

    /// Forgets a node's states that lie past the first `length` tokens of its text.
    pub(super) fn truncate(&mut self, node: NodeId, length: usize) {
        self.saved.retain(|saved| saved.point.node != node || saved.point.length <= length);
    }

    /// Empties every page into at most so many swap `slots`. No sequence may be open.
    pub(super) fn vacate(&mut self, slots: usize, effects: &mut Effects) {
        self.resize_swap(slots.min(self.size.swap_slots), effects);
        while self.saved.iter().any(|saved| matches!(saved.place, Place::Page(_))) {
            self.evict(None, effects);
        }
    }

    /// Takes new pages in place of those that were vacated.
    pub(super) fn resize(&mut self, size: PoolSize, effects: &mut Effects) {
        self.resize_swap(size.swap_slots, effects);
        self.size = size;
    }

    fn resize_swap(&mut self, slots: usize, effects: &mut Effects) {
        let is_past = |saved: &mut Saved| matches!(saved.place, Place::Swapped(slot) if slot as usize >= slots);
        effects.dropped.extend(self.saved.extract_if(.., is_past).map(|saved| saved.point.node));
        self.size.swap_slots = slots;
    }

    /// Frees the least recently used page, and returns it. Its state goes to the swap space, if that has room or holds an
    /// older one. The state at `spared` keeps its swap slot.
    fn evict(&mut self, spared: Option<Point>, effects: &mut Effects) -> u32 {
        let victim = self.least_recent(|saved| matches!(saved.place, Place::Page(_)));
        let Some(victim @ Saved { place: Place::Page(page), .. }) = victim else {
            unreachable!("the caller has checked that open sequences leave a page");
        };
        if self.vacant_slot().is_none()
            && let Some(oldest) =
                self.least_recent(|saved| saved.last_used < victim.last_used && Some(saved.point) != spared)
        {
            self.discard(oldest.point, effects);
        }
        match self.vacant_slot().zip(self.find(victim.point)) {
            Some((slot, index)) => {
                self.saved[index].place = Place::Swapped(slot);
                effects.transfers.push(Transfer::SwapOut { pool: STATE_POOL, page, slot });
            }
            None => {
                self.discard(victim.point, effects);
            }
        }
        page
    }

    /// Forgets a saved state, and returns the place that this frees.
    fn discard(&mut self, point: Point, effects: &mut Effects) -> Option<Place> {
        let index = self.find(point)?;
        effects.dropped.push(point.node);
        Some(self.saved.swap_remove(index).place)
    }

    fn touch(&mut self, point: Point) {
        self.clock += 1;
        if let Some(index) = self.find(point) {
            self.saved[index].last_used = self.clock;
        }
    }

    fn find(&self, point: Point) -> Option<usize> {
        self.saved.iter().position(|saved| saved.point == point)
    }

    fn least_recent(&self, may_go: impl Fn(&Saved) -> bool) -> Option<Saved> {
        self.saved.iter().copied().filter(may_go).min_by_key(|saved| saved.last_used)
    }

    fn is_taken(&self, place: Place) -> bool {
        self.saved.iter().any(|saved| saved.place == place)
    }

    fn vacant_page(&self) -> Option<u32> {
        (0..self.size.pages as u32).find(|&page| !self.open.contains(&page) && !self.is_taken(Place::Page(page)))
    }

    fn vacant_slot(&self) -> Option<u32> {
        (0..self.size.swap_slots as u32).find(|&slot| !self.is_taken(Place::Swapped(slot)))
    }
}
