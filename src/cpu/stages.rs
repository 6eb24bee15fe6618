//! Work shared by stealing.
//!
//! Each thread starts with a contiguous share of a stage's items and takes them from the front, so
//! it reads memory in one stream and knows what to prefetch. When it runs out, it steals from the
//! back of other shares, so a thread that is late or slow holds nobody up.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::pool::{Latecomers, Padded, Pool};

pub(super) const MAX_STAGES: usize = 3;

/// Items that may run in any order, once all those of earlier stages have finished.
#[derive(Clone, Copy)]
pub(super) struct Stage {
    pub items: usize,
    /// How many items at the back of each share may be stolen.
    pub stealable: usize,
}

impl Stage {
    pub(super) fn new(items: usize) -> Self {
        Self { items, stealable: items }
    }

    pub(super) fn share(self, owner: usize, threads: usize) -> Range<usize> {
        // Rounding down gives the least to thread 0, which starts last.
        self.items * owner / threads..self.items * (owner + 1) / threads
    }
}

/// One item of one stage.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub stage: usize,
    pub item: usize,
    /// The thread in whose share the item lies.
    pub owner: usize,
    /// Whether a thread other than the owner runs the item. If not, this thread has just run all earlier items of the
    /// share, in order.
    pub stolen: bool,
    /// Whether this thread has just run the item before, which may have prefetched for this one.
    pub follows: bool,
    /// Whether this thread will probably run the item after.
    pub leads: bool,
}

/// The `index`th range of `size` items in `0..count`.
pub(super) fn piece(index: usize, size: usize, count: usize) -> Range<usize> {
    (index * size).min(count)..((index + 1) * size).min(count)
}

impl Pool {
    /// Calls `job` with each range of `chunk` items in `0..count`, on whichever thread is free.
    pub(crate) fn for_each_chunk(&self, count: usize, chunk: usize, job: impl Fn(Range<usize>) + Sync) {
        self.run_stages(&[Stage::new(count.div_ceil(chunk))], &|task| job(piece(task.item, chunk, count)));
    }

    /// Runs every task exactly once. This thread starts the workers, and then joins them.
    pub(super) fn run_stages(&self, stages: &[Stage], job: &(dyn Fn(Task) + Sync)) {
        let Some(mut team) = self.team() else {
            return run_alone(stages, self.threads(), job);
        };
        for (owner, Padded(shares)) in self.shares.iter().enumerate() {
            for (index, stage) in stages.iter().enumerate() {
                shares[index].store(pack(stage.share(owner, self.threads())), Relaxed);
            }
        }
        let work = Work { pool: self, stages, job, finished: Default::default(), abandoned: AtomicBool::new(false) };
        team.run(Latecomers::Excused, &|thread| work.join(thread), || work.join(0));
    }
}

fn run_alone(stages: &[Stage], threads: usize, job: &dyn Fn(Task)) {
    for (index, stage) in stages.iter().enumerate() {
        for owner in 0..threads {
            for item in stage.share(owner, threads) {
                job(Task { stage: index, item, owner, stolen: false, follows: item > 0, leads: true });
            }
        }
    }
}

struct Work<'a> {
    pool: &'a Pool,
    stages: &'a [Stage],
    job: &'a (dyn Fn(Task) + Sync),
    /// Items that are done, in each stage.
    finished: Padded<[AtomicUsize; MAX_STAGES]>,
    /// A thread has panicked, so its items will never be done.
    abandoned: AtomicBool,
}

impl Work<'_> {
    fn join(&self, thread: usize) {
        let on_unwind = SetOnDrop(&self.abandoned);
        for (index, stage) in self.stages.iter().enumerate() {
            let finished = &self.finished.0[index];
            finished.fetch_add(self.run_stage(thread, index), Release);
            // Only the caller awaits the last stage. Workers that watched its count would slow those that add to it.
            if thread > 0 && index + 1 == self.stages.len() {
                break;
            }
            self.pool.wait_until(|| finished.load(Acquire) == stage.items || self.abandoned.load(Relaxed));
            if self.abandoned.load(Relaxed) {
                break;
            }
        }
        std::mem::forget(on_unwind);
    }

    /// Runs items until none is left to take, and counts them.
    fn run_stage(&self, thread: usize, index: usize) -> usize {
        let (threads, stage) = (self.pool.threads(), self.stages[index]);
        let mut count = 0;
        let mut run = |item, owner, follows, leads| {
            (self.job)(Task { stage: index, item, owner, stolen: owner != thread, follows, leads });
            count += 1;
        };
        let (share, first) = (|owner: usize| &self.pool.shares[owner].0[index], stage.share(thread, threads).start);
        while let Some(item) = take_front(share(thread)) {
            run(item, thread, item > first, true);
        }
        for owner in (thread + 1..threads).chain(0..thread) {
            let kept = stage.share(owner, threads).end.saturating_sub(stage.stealable);
            while let Some(items) = take_back(share(owner), kept, threads) {
                for item in items.clone() {
                    run(item, owner, item > items.start, item + 1 < items.end);
                }
            }
        }
        count
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn pack(items: Range<usize>) -> u64 {
    u64::from(u32::try_from(items.end).expect("a stage has fewer than 2³² items")) << 32 | items.start as u64
}

fn unpack(word: u64) -> Range<usize> {
    word as u32 as usize..(word >> 32) as usize
}

fn take_front(share: &AtomicU64) -> Option<usize> {
    let taken = share.try_update(Relaxed, Relaxed, |word| (!unpack(word).is_empty()).then_some(word + 1));
    taken.ok().map(|word| unpack(word).start)
}

/// Takes some of the last items, from `kept` on: several, because each theft starts with nothing prefetched,
/// but few enough that the other `threads` will not have to wait for them.
fn take_back(share: &AtomicU64, kept: usize, threads: usize) -> Option<Range<usize>> {
    let last = |word: u64| {
        let Range { start, end } = unpack(word);
        end - end.saturating_sub(start.max(kept)).div_ceil(2 * threads)..end
    };
    let shorten = |word| (!last(word).is_empty()).then(|| pack(unpack(word).start..last(word).start));
    share.try_update(Relaxed, Relaxed, shorten).ok().map(last)
}
