//! The joins that wait their turn in a word, as (rank, left node), lowest first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// A heap that outgrows the CPU's caches costs several misses a step, so a word that long is swept rank by rank.
const LARGEST_HEAP: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct JoinQueue {
    heap: BinaryHeap<Reverse<(u32, usize)>>,
    /// The rest of the rank that is being swept, last node first.
    sweep: Vec<(u32, usize)>,
    /// The nodes of each rank that is yet to be swept, in no order. Those ranks are above `swept`.
    later: BTreeMap<u32, Vec<usize>>,
    swept: Option<u32>,
}

impl JoinQueue {
    pub(super) fn push(&mut self, rank: u32, node: usize) {
        let is_long = self.heap.len() >= LARGEST_HEAP || self.swept.is_some();
        if is_long && Some(rank) > self.swept {
            self.later.entry(rank).or_default().push(node);
        } else {
            self.heap.push(Reverse((rank, node)));
        }
    }

    pub(super) fn pop(&mut self) -> Option<(u32, usize)> {
        if self.sweep.is_empty()
            && let Some((rank, nodes)) = self.later.pop_first()
        {
            self.sweep.extend(nodes.into_iter().map(|node| (rank, node)));
            // They came in a few ordered runs, which the stable sort merges in linear time.
            self.sweep.sort_by_key(|&entry| Reverse(entry));
            self.swept = Some(rank);
        }
        let in_heap = self.heap.peek().map(|it| it.0);
        let next = self.sweep.pop_if(|next| in_heap.is_none_or(|in_heap| *next < in_heap));
        let next = next.or_else(|| self.heap.pop().map(|it| it.0));
        if next.is_none() {
            self.swept = None;
        }
        next
    }
}

#[test]
fn entries_leave_in_the_order_of_one_heap() {
    use rand::{RngExt, SeedableRng};

    let (mut rng, mut queue) = (rand_pcg::Pcg64::seed_from_u64(1), JoinQueue::default());
    for (length, ranks) in [(10, 5), (3 * LARGEST_HEAP, 4), (100, 50), (3 * LARGEST_HEAP, 100_000), (1, 1)] {
        let (mut heap, mut pushes, mut has_swept) = (BinaryHeap::new(), length, false);
        loop {
            for _ in 0..pushes {
                let (rank, node) = (rng.random_range(0..ranks), rng.random_range(0..length));
                queue.push(rank, node);
                heap.push(Reverse((rank, node)));
            }
            let expected = heap.pop().map(|it| it.0);
            assert_eq!(queue.pop(), expected);
            has_swept |= queue.swept.is_some();
            if expected.is_none() {
                break;
            }
            pushes = [0, 0, 0, 1, 1, 2][rng.random_range(0..6)];
        }
        assert_eq!(has_swept, length > LARGEST_HEAP);
    }
}
