//! Opens, extends, cuts and closes sequences of tokens over the pools' pages, and over any recurrent states.

use super::pool::{Effects, Pool};
use super::states::{Point, States};
use super::tree::{Location, NodeId, Tree};
use super::types::{Prefix, Scope, Token, Transfer};
use crate::plan::{CacheSizes, PAGE_TOKENS, POOLS};

/// A sequence whose pages stay in place until [`KvCache::close`] gets it back.
#[derive(Debug)]
#[must_use = "its pages stay pinned until it is closed"]
pub(crate) struct OpenSequence {
    scope: Scope,
    /// The tokens that have been committed.
    length: usize,
    /// A node for each page that is committed or reserved.
    nodes: Vec<NodeId>,
    /// The page of each node, in each pool. Those before `first_pinned` mean nothing.
    page_tables: [Vec<u32>; POOLS],
    first_pinned: [usize; POOLS],
    /// The page that holds its recurrent state, if the model has one.
    state: Option<u32>,
}

impl OpenSequence {
    pub(crate) fn length(&self) -> usize {
        self.length
    }

    /// The table of a pool that no layer uses is empty.
    pub(crate) fn page_tables(&self) -> [&[u32]; POOLS] {
        self.page_tables.each_ref().map(Vec::as_slice)
    }

    pub(crate) fn state(&self) -> Option<u32> {
        self.state
    }
}

/// What is not open stays cached until its pages are needed, and then until its swap slots are.
pub(crate) struct KvCache {
    tree: Tree,
    /// Only those that some layer uses.
    pools: Vec<Pool>,
    /// `None` unless the model has recurrent layers.
    states: Option<States>,
    effects: Effects,
}

/// The end of the first `length` tokens of a branch, unless that is its start.
fn point_on(path: &[NodeId], length: usize) -> Option<Point> {
    Some(Point { node: path[length.checked_sub(1)? / PAGE_TOKENS], length })
}

impl KvCache {
    pub(crate) fn new(sizes: CacheSizes) -> Self {
        let used = sizes.pools.into_iter().enumerate().filter(|(_, size)| size.pages > 0);
        let pools = used.map(|(index, size)| Pool::new(index, size)).collect();
        let states = (sizes.states.pages > 0).then(|| States::new(sizes.states));
        Self { tree: Tree::default(), pools, states, effects: Effects::default() }
    }

    /// Whether sequences have a state, which every pass changes in place.
    pub(crate) fn is_recurrent(&self) -> bool {
        self.states.is_some()
    }

    /// Opens a sequence with as much of the prefix as is cached. `None` if other sequences hold too many pages.
    pub(crate) fn open(&mut self, prefix: Prefix) -> Option<OpenSequence> {
        let (mut best_path, mut best_length) = (Vec::new(), 0);
        self.tree.for_each_match(prefix.scope, prefix.tokens, |path, common| {
            // States are saved only at a few points of a text, so a guess must be right up to one of those.
            let revealed =
                if self.is_recurrent() { common } else { self.revealed_length(path, common, prefix.trusted) };
            let length = self.resumable_length(path, revealed.min(prefix.most));
            if length > best_length {
                (best_path, best_length) = (path.to_vec(), length);
            }
        });
        self.attach(prefix.scope, best_path, best_length, best_length <= prefix.trusted)
    }

    /// Makes room for so many more `tokens`, or returns false if other sequences hold too many pages.
    #[must_use]
    pub(crate) fn reserve(&mut self, sequence: &mut OpenSequence, tokens: usize) -> bool {
        let missing = (sequence.length + tokens).div_ceil(PAGE_TOKENS).saturating_sub(sequence.nodes.len());
        if self.pools.iter().any(|pool| pool.room() < missing) {
            return false;
        }
        for _ in 0..missing {
            let node = self.tree.add(sequence.scope, sequence.nodes.last().copied());
            self.tree[node].users += 1;
            sequence.nodes.push(node);
            for pool in &mut self.pools {
                pool.pin(&mut self.tree, node);
                sequence.page_tables[pool.index].push(pool.place(&mut self.tree, node, node, &mut self.effects));
            }
        }
        self.prune_dropped();
        true
    }

    /// Records that the next reserved positions now hold `tokens`, and lets go of the pages behind a window.
    pub(crate) fn commit(&mut self, sequence: &mut OpenSequence, tokens: &[Token]) {
        for &token in tokens {
            self.tree[sequence.nodes[sequence.length / PAGE_TOKENS]].tokens.push(token);
            sequence.length += 1;
        }
        for pool in &mut self.pools {
            let first_pinned = &mut sequence.first_pinned[pool.index];
            while *first_pinned < pool.first_needed(sequence.length) {
                pool.unpin(&mut self.tree, sequence.nodes[*first_pinned]);
                *first_pinned += 1;
            }
        }
    }

    /// The first page of each pool that a sequence of this `length` still needs. It needs none of a pool that no layer uses.
    pub(crate) fn first_needed(&self, length: usize) -> [usize; POOLS] {
        let mut first = [length.div_ceil(PAGE_TOKENS); POOLS];
        for pool in &self.pools {
            first[pool.index] = pool.first_needed(length);
        }
        first
    }

    /// Frees the pages behind a sequence's windows, for one that committed them without filling them.
    pub(crate) fn drop_behind_windows(&mut self, sequence: &OpenSequence) {
        for pool in &mut self.pools {
            for &node in &sequence.nodes[..sequence.first_pinned[pool.index]] {
                pool.free(&mut self.tree, node);
            }
        }
    }

    /// Records that a text ends here, so that whoever has all of it may reuse all of it.
    pub(crate) fn mark_end(&mut self, sequence: &OpenSequence) {
        if let Some(last) = sequence.length.checked_sub(1) {
            self.tree[sequence.nodes[last / PAGE_TOKENS]].mark_end();
        }
    }

    /// Keeps the recurrent state after a sequence's first `length` tokens, so that other texts can part from it there. That
    /// can be done only while it has just so many, unless the state is saved already. It may find no room.
    pub(crate) fn checkpoint(&mut self, sequence: &OpenSequence, length: usize) {
        let (Some(states), Some(page)) = (&mut self.states, sequence.state) else { return };
        if length > sequence.length {
            return;
        }
        let Some(point) = point_on(&sequence.nodes, length) else { return };
        let in_page = (length - 1) % PAGE_TOKENS + 1;
        let is_alike = |other: &Point| other.length == length && self.tree.begin_alike(other.node, point.node, in_page);
        let found = states.points().find(is_alike);
        match found {
            // It moves to the newest copy of its page, which will stay cached the longest.
            Some(found) => states.hand_over(found, point.node, &mut self.effects),
            None if length == sequence.length => states.save(page, point, &mut self.effects),
            None => {}
        }
        states.renew(point);
        self.prune_dropped();
    }

    /// Forgets the tokens from `length` on, unless another text needs them. The result is shorter if the pages behind
    /// a window have gone, or no recurrent state was saved there.
    /// It is `None`, and the sequence is closed, if it needs a page that others hold.
    pub(crate) fn truncate(&mut self, sequence: OpenSequence, length: usize) -> Option<OpenSequence> {
        if length >= sequence.length {
            return Some(sequence);
        }
        self.detach(&sequence, None);
        let OpenSequence { scope, mut nodes, .. } = sequence;
        let length = self.resumable_length(&nodes, length);
        for node in nodes.split_off(length.div_ceil(PAGE_TOKENS)).into_iter().rev() {
            if self.tree[node].is_idle_leaf() {
                self.remove(node);
            }
        }
        if let Some(&last) = nodes.last()
            && self.tree[last].is_idle_leaf()
        {
            self.tree[last].truncate(length - (nodes.len() - 1) * PAGE_TOKENS);
            if let Some(states) = &mut self.states {
                states.truncate(last, length);
            }
        }
        self.attach(scope, nodes, length, true)
    }

    /// Its pages stay cached, and so does any state. Those that repeat an earlier text take that one's place.
    pub(crate) fn close(&mut self, sequence: OpenSequence) {
        let end = point_on(&sequence.nodes, sequence.length);
        self.close_at(sequence, end);
    }

    /// As `close`, for a sequence whose state has been spoilt by a pass that was not committed.
    pub(crate) fn abandon(&mut self, sequence: OpenSequence) {
        self.close_at(sequence, None);
    }

    /// `state_point` is what the sequence's state is kept as, if it is kept.
    fn close_at(&mut self, sequence: OpenSequence, state_point: Option<Point>) {
        for &node in &sequence.nodes {
            while let Some(twin) = self.tree.idle_twin(node) {
                self.inherit(node, twin);
            }
        }
        self.detach(&sequence, state_point);
        if let Some(&last) = sequence.nodes.last() {
            self.prune(last);
        }
    }

    /// Frees all that a scope has cached, but for what is open.
    pub(crate) fn forget(&mut self, scope: Scope) {
        for node in self.tree.nodes_of(scope).into_iter().rev() {
            if self.tree[node].is_idle_leaf() {
                self.remove(node);
            }
        }
    }

    /// Moves all that is cached out of the pages, as far as the swap space holds it both now and at the next `sizes`. No
    /// sequence may be open.
    pub(crate) fn vacate(&mut self, sizes: CacheSizes) {
        for pool in &mut self.pools {
            pool.vacate(&mut self.tree, sizes.pools[pool.index].swap_slots, &mut self.effects);
        }
        if let Some(states) = &mut self.states {
            states.vacate(sizes.states.swap_slots, &mut self.effects);
        }
        self.prune_dropped();
    }

    /// Takes new pages in place of those that were vacated.
    pub(crate) fn resize(&mut self, sizes: CacheSizes) {
        for pool in &mut self.pools {
            pool.resize_pages(sizes.pools[pool.index].pages);
            pool.resize_swap(&mut self.tree, sizes.pools[pool.index].swap_slots, &mut self.effects);
        }
        if let Some(states) = &mut self.states {
            states.resize(sizes.states, &mut self.effects);
        }
        self.prune_dropped();
    }

    /// The moves that must be made, in this order, before any page is read or written.
    pub(crate) fn take_transfers(&mut self) -> impl Iterator<Item = Transfer> {
        self.effects.transfers.drain(..)
    }

    /// How many of the `common` tokens of a branch a caller may learn that it shares.
    fn revealed_length(&self, path: &[NodeId], common: usize, trusted: usize) -> usize {
        let may_reveal = |&length: &usize| {
            length <= trusted
                || length.is_multiple_of(PAGE_TOKENS)
                || self.tree[path[length / PAGE_TOKENS]].ends_after(length % PAGE_TOKENS)
        };
        (0..=common).rfind(may_reveal).unwrap_or(0)
    }

    /// The longest start of a branch, up to `length` tokens, from which a sequence can go on.
    fn resumable_length(&self, path: &[NodeId], length: usize) -> usize {
        let Some(states) = &self.states else { return self.intact_length(path, length) };
        let is_usable = |point: &Point| {
            point.length <= length
                && point_on(path, point.length) == Some(*point)
                && self.intact_length(path, point.length) == point.length
        };
        states.points().filter(is_usable).map(|point| point.length).max().unwrap_or(0)
    }

    /// The longest start of a branch, up to `length` tokens, for which every pool still has what is needed.
    fn intact_length(&self, path: &[NodeId], mut length: usize) -> usize {
        loop {
            let first_gap = |pool: &Pool| {
                let mut needed = pool.first_needed(length)..length.div_ceil(PAGE_TOKENS);
                needed.find(|&page| self.tree[path[page]].entries[pool.index].location == Location::Absent)
            };
            match self.pools.iter().filter_map(first_gap).min() {
                Some(page) => length = page * PAGE_TOKENS,
                None => return length,
            }
        }
    }

    /// Opens the first `length` tokens of a branch. A last page that is not whole is copied, unless it `is_own` and
    /// holds nothing more. A stranger's page might be a guess, which would be confirmed by staying cached for longer.
    fn attach(&mut self, scope: Scope, mut nodes: Vec<NodeId>, length: usize, is_own: bool) -> Option<OpenSequence> {
        nodes.truncate(length.div_ceil(PAGE_TOKENS));
        let in_last = length % PAGE_TOKENS;
        let is_anothers =
            |&last: &NodeId| !is_own || self.tree[last].tokens.len() > in_last || !self.tree[last].is_idle_leaf();
        let copied = nodes.last().copied().filter(|last| in_last > 0 && is_anothers(last));
        for pool in &self.pools {
            let is_new = |&&node: &&NodeId| Some(node) == copied || self.tree[node].entries[pool.index].pins == 0;
            if nodes[pool.first_needed(length)..].iter().filter(is_new).count() > pool.room() {
                return None;
            }
        }
        if self.states.as_ref().is_some_and(|states| !states.has_room()) {
            return None;
        }
        let state = self.states.as_mut().map(|states| states.open(point_on(&nodes, length), is_own, &mut self.effects));
        if let Some(original) = copied {
            nodes.pop();
            nodes.push(self.tree.branch(original, in_last));
        }
        for &node in &nodes {
            self.tree[node].users += 1;
        }

        let mut sequence =
            OpenSequence { scope, length, nodes, page_tables: Default::default(), first_pinned: [0; POOLS], state };
        for pool in &mut self.pools {
            let first = pool.first_needed(length);
            for &node in &sequence.nodes[first..] {
                pool.pin(&mut self.tree, node);
            }
            let mut table = vec![0; sequence.nodes.len()];
            // The copy comes first, before any other page could evict its original.
            for index in (first..table.len()).rev() {
                let node = sequence.nodes[index];
                let source = copied.filter(|_| index + 1 == table.len()).unwrap_or(node);
                table[index] = pool.place(&mut self.tree, node, source, &mut self.effects);
            }
            (sequence.page_tables[pool.index], sequence.first_pinned[pool.index]) = (table, first);
        }
        self.prune_dropped();
        Some(sequence)
    }

    fn detach(&mut self, sequence: &OpenSequence, state_point: Option<Point>) {
        if let (Some(states), Some(page)) = (&mut self.states, sequence.state) {
            states.close(page, state_point);
        }
        for pool in &mut self.pools {
            // The last pages count as the least recently used, since they are of no use without the first.
            for &node in sequence.nodes[sequence.first_pinned[pool.index]..].iter().rev() {
                pool.unpin(&mut self.tree, node);
            }
        }
        for &node in &sequence.nodes {
            self.tree[node].users -= 1;
        }
    }

    /// Gives a node all that its `twin` has, and removes that.
    fn inherit(&mut self, heir: NodeId, twin: NodeId) {
        self.tree.inherit(heir, twin);
        if let Some(states) = &mut self.states {
            for point in states.points().filter(|point| point.node == twin).collect::<Vec<_>>() {
                states.hand_over(point, heir, &mut self.effects);
            }
        }
        self.remove(twin);
    }

    fn prune_dropped(&mut self) {
        while let Some(node) = self.effects.dropped.pop() {
            self.prune(node);
        }
    }

    /// Removes a leaf from which no sequence could go on, and then each ancestor that this leaves so.
    fn prune(&mut self, leaf: NodeId) {
        let mut next = Some(leaf);
        while let Some(id) = next {
            let node = &self.tree[id];
            let has_gap = self.pools.iter().any(|pool| node.entries[pool.index].location == Location::Absent);
            let lacks_state = self.states.as_ref().is_some_and(|states| states.points().all(|point| point.node != id));
            if !(node.is_idle_leaf() && (has_gap || lacks_state || node.tokens.is_empty())) {
                return;
            }
            next = self.remove(id);
        }
    }

    /// Returns the node's parent.
    fn remove(&mut self, node: NodeId) -> Option<NodeId> {
        for pool in &mut self.pools {
            pool.free(&mut self.tree, node);
        }
        if let Some(states) = &mut self.states {
            states.truncate(node, 0);
        }
        // Its number may be given to another node.
        self.effects.dropped.retain(|&dropped| dropped != node);
        self.tree.remove(node)
    }
}
