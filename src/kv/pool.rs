//! One pool's pages and swap slots, and which node loses its own when they run out.

use super::tree::{Entry, Location, NodeId, Tree};
use super::types::Transfer;
use crate::plan::{PAGE_TOKENS, PoolSize};

/// Numbered places, each of which is free or belongs to a node.
struct Places {
    capacity: usize,
    /// It grows as places are first used, so that memory that is never needed is never touched.
    owners: Vec<Option<NodeId>>,
    freed: Vec<u32>,
}

impl Places {
    fn new(capacity: usize) -> Self {
        Self { capacity, owners: Vec::new(), freed: Vec::new() }
    }

    fn take(&mut self, owner: NodeId) -> Option<u32> {
        if let Some(place) = self.freed.pop() {
            self.owners[place as usize] = Some(owner);
            return Some(place);
        }
        if self.owners.len() == self.capacity {
            return None;
        }
        self.owners.push(Some(owner));
        Some(self.owners.len() as u32 - 1)
    }

    fn free(&mut self, place: u32) {
        self.owners[place as usize] = None;
        self.freed.push(place);
    }

    fn owners(&self) -> impl Iterator<Item = NodeId> {
        self.owners.iter().flatten().copied()
    }
}

pub(super) struct Pool {
    /// Its number among the pools.
    pub index: usize,
    window: Option<usize>,
    pages: Places,
    swap: Places,
    /// How many nodes are pinned.
    pinned: usize,
    clock: u64,
}

/// What taking a page does to other nodes.
#[derive(Default)]
pub(super) struct Effects {
    pub transfers: Vec<Transfer>,
    /// The nodes that have lost their keys and values in some pool, or a recurrent state.
    pub dropped: Vec<NodeId>,
}

impl Pool {
    pub(super) fn new(index: usize, size: PoolSize) -> Self {
        let (pages, swap) = (Places::new(size.pages), Places::new(size.swap_slots));
        Self { index, window: size.window, pages, swap, pinned: 0, clock: 0 }
    }

    /// How many more nodes can be pinned.
    pub(super) fn room(&self) -> usize {
        self.pages.capacity - self.pinned
    }

    /// The first page that a sequence of `length` tokens needs, if it may compute its last token again.
    pub(super) fn first_needed(&self, length: usize) -> usize {
        self.window.map_or(0, |window| length.saturating_sub(window) / PAGE_TOKENS)
    }

    pub(super) fn pin(&mut self, tree: &mut Tree, node: NodeId) {
        let entry = &mut tree[node].entries[self.index];
        self.pinned += usize::from(entry.pins == 0);
        entry.pins += 1;
    }

    pub(super) fn unpin(&mut self, tree: &mut Tree, node: NodeId) {
        let entry = &mut tree[node].entries[self.index];
        entry.pins -= 1;
        self.pinned -= usize::from(entry.pins == 0);
        self.clock += 1;
        entry.last_used = self.clock;
    }

    /// Frees a node's page or slot.
    pub(super) fn free(&mut self, tree: &mut Tree, node: NodeId) {
        match std::mem::take(&mut tree[node].entries[self.index].location) {
            Location::Absent => {}
            Location::Page(page) => self.pages.free(page),
            Location::Swapped(slot) => self.swap.free(slot),
        }
    }

    /// Gives a pinned node a page, and fills that from `source`, which may be the node itself. Returns the page.
    pub(super) fn place(&mut self, tree: &mut Tree, node: NodeId, source: NodeId, effects: &mut Effects) -> u32 {
        if let Location::Page(page) = tree[node].entries[self.index].location {
            return page;
        }
        // If the source is evicted below, the page that it gives up is the one that is taken, and needs no copy.
        let from = tree[source].entries[self.index].location;
        let page = self.pages.take(node).unwrap_or_else(|| {
            self.evict(tree, Some(source), effects);
            self.pages.take(node).expect("an eviction frees a page")
        });
        let pool = self.index;
        match from {
            Location::Page(from) if from != page => effects.transfers.push(Transfer::Copy { pool, from, to: page }),
            Location::Swapped(slot) => effects.transfers.push(Transfer::SwapIn { pool, slot, page }),
            Location::Page(_) | Location::Absent => {}
        }
        self.free(tree, node);
        tree[node].entries[pool].location = Location::Page(page);
        page
    }

    /// Gives the swap space so many `slots`. Nodes that lie past them lose their keys and values.
    pub(super) fn resize_swap(&mut self, tree: &mut Tree, slots: usize, effects: &mut Effects) {
        while self.swap.owners.len() > slots {
            if let Some(&Some(node)) = self.swap.owners.last() {
                self.free(tree, node);
                effects.dropped.push(node);
            }
            self.swap.owners.pop();
        }
        self.swap.freed.retain(|&slot| (slot as usize) < slots);
        self.swap.capacity = slots;
    }

    /// Empties every page into at most so many swap `slots`. No node may be pinned.
    pub(super) fn vacate(&mut self, tree: &mut Tree, slots: usize, effects: &mut Effects) {
        self.resize_swap(tree, slots.min(self.swap.capacity), effects);
        for _ in 0..self.pages.owners().count() {
            self.evict(tree, None, effects);
        }
    }

    /// The pool must be vacant.
    pub(super) fn resize_pages(&mut self, pages: usize) {
        assert!(self.pages.owners().next().is_none(), "no node lies in a page that is replaced");
        self.pages = Places::new(pages);
    }

    /// Frees the least recently used page, whose contents go to the swap space if there is any. The `spared` node
    /// keeps its swap slot.
    fn evict(&mut self, tree: &mut Tree, spared: Option<NodeId>, effects: &mut Effects) {
        let victim = self.least_recent(tree, self.pages.owners()).expect("the caller has checked the pool's room");
        let Location::Page(page) = tree[victim].entries[self.index].location else {
            unreachable!("a page's owner lies in it");
        };
        self.free(tree, victim);
        let mut slot = self.swap.take(victim);
        if slot.is_none()
            && let Some(oldest) = self.least_recent(tree, self.swap.owners().filter(|&node| Some(node) != spared))
        {
            self.free(tree, oldest);
            effects.dropped.push(oldest);
            slot = self.swap.take(victim);
        }
        match slot {
            Some(slot) => {
                tree[victim].entries[self.index].location = Location::Swapped(slot);
                effects.transfers.push(Transfer::SwapOut { pool: self.index, page, slot });
            }
            None => effects.dropped.push(victim),
        }
    }

    fn least_recent(&self, tree: &Tree, nodes: impl Iterator<Item = NodeId>) -> Option<NodeId> {
        let entry = |node: NodeId| -> &Entry { &tree[node].entries[self.index] };
        nodes.filter(|&node| entry(node).pins == 0).min_by_key(|&node| entry(node).last_used)
    }
}
