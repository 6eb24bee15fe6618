//! The feed-forward step for one token and a list of scattered neurons.
//!
//! The list is cut into batches, and each batch's sum is taken from zero. A thread adds the batches
//! of its own share to one running sum, in order. A stolen batch is set aside, and added in its place
//! at the end. So the result does not depend on who ran what, and few sums pass between cores.
//!
//! A strip of columns for each thread would leave no sums to add up, but so many short reads of `down` cost more than that saves.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Units;
use crate::cpu::activations::ActivationsView;
use crate::cpu::disjoint::Tile;
use crate::cpu::kernels::{Factors, Kernels};
use crate::cpu::listed::{self, BATCH, multiply_batch};
use crate::cpu::memory::Aligned;
use crate::cpu::pool::Padded;
use crate::cpu::prefetch::{Upcoming, fetch_now};
use crate::cpu::stages::{Stage, Task, piece};
use crate::cpu::{Disjoint, Pool, Write};

/// Batches that can be stolen from one share.
const STEALABLE: usize = 63;
/// Columns that one task adds up at the end.
const STRIP: usize = 256;

pub(super) struct PartialSums {
    /// `[thread][1 + STEALABLE][width]`: the running sum, then stolen batches from the last one back.
    values: Aligned<f32>,
    share_counts: Vec<Padded<ShareCounts>>,
    /// For each thread, the gates of its next batch.
    ahead: Vec<Padded<Fired>>,
}

/// The first `count` of these neurons have fired.
#[derive(Clone, Copy, Default)]
struct Fired {
    neurons: [u32; BATCH],
    gates: [f32; BATCH],
    count: usize,
}

/// What has happened to one share.
#[derive(Default)]
struct ShareCounts {
    fired: AtomicUsize,
    stolen: AtomicUsize,
}

impl PartialSums {
    pub(super) fn new(width: usize, threads: usize) -> Self {
        Self {
            values: Aligned::new(threads * (1 + STEALABLE) * width),
            share_counts: (0..threads).map(|_| Padded::default()).collect(),
            ahead: (0..threads).map(|_| Padded::default()).collect(),
        }
    }
}

pub(super) struct Neurons<'a> {
    pub units: Units<'a>,
    pub picked: &'a [u32],
    pub input: ActivationsView<'a>,
}

impl Neurons<'_> {
    /// Adds the neurons' outputs to `out`, and counts those that fired.
    pub(super) fn add_to(&self, pool: &Pool, sums: &mut PartialSums, out: &mut [f32]) -> usize {
        let (width, threads) = (out.len(), pool.threads());
        assert!(threads <= sums.share_counts.len(), "the scratch was made for this many threads");
        sums.share_counts.fill_with(Padded::default);
        let (values, share_counts, out) = (Disjoint::new(&mut sums.values), &sums.share_counts, Disjoint::new(out));
        let ahead = Disjoint::new(&mut sums.ahead);
        let batches = Stage { items: self.picked.len().div_ceil(BATCH), stealable: STEALABLE };
        let place = |owner: usize, slot: usize, columns: Range<usize>| {
            let start = (owner * (1 + STEALABLE) + slot) * width;
            start + columns.start..start + columns.end
        };

        let run_batch = |task @ Task { item, owner, stolen, .. }| {
            let (share, Padded(counts)) = (batches.share(owner, threads), &share_counts[owner]);
            let [batch, next, after] = listed::batches(self.picked, task, share.clone());
            let slot = if stolen { share.end - item } else { 0 };
            // SAFETY: only a share's owner uses its slot 0, and each stolen batch has a slot of its own.
            let sum = unsafe { values.slice(place(owner, slot, 0..width)) };
            // SAFETY: only a share's owner uses this.
            let ahead = (!stolen).then(|| unsafe { &mut ahead.slice(owner..owner + 1)[0].0 });
            let (fired, write) = match &ahead {
                Some(fired) if item > share.start => (**fired, Write::Add),
                _ => (self.start(batch, next), Write::Store),
            };
            let next = self.step(fired, [next, after], sum, write);
            if let Some(ahead) = ahead {
                *ahead = next;
            }
            counts.fired.fetch_add(fired.count, Relaxed);
            counts.stolen.fetch_add(usize::from(stolen), Relaxed);
        };
        let add_up = |columns: Range<usize>| {
            // SAFETY: strips do not overlap.
            let out = unsafe { out.slice(columns.clone()) };
            // SAFETY: the batches are finished.
            let read = |owner: usize, slot: usize| unsafe { values.read(place(owner, slot, columns.clone())) };
            let slots = |owner: usize| {
                let stolen = share_counts[owner].0.stolen.load(Relaxed);
                let running = (stolen < batches.share(owner, threads).len()).then_some(0);
                running.into_iter().chain((1..=stolen).rev())
            };
            // The sums are in other cores' caches, which are as slow to answer as memory.
            (0..threads).for_each(|owner| slots(owner).for_each(|slot| fetch_now(read(owner, slot))));
            let total = &mut [0.0; STRIP][..columns.len()];
            for owner in 0..threads {
                total.fill(0.0);
                slots(owner).for_each(|slot| add(total, read(owner, slot)));
                add(out, total);
            }
        };
        pool.run_stages(&[batches, Stage::new(width.div_ceil(STRIP))], &|task| match task.stage {
            0 => run_batch(task),
            _ => add_up(piece(task.item, STRIP, width)),
        });
        share_counts.iter().map(|Padded(counts)| counts.fired.load(Relaxed)).sum()
    }

    /// Keeps the neurons of `batch` that fire.
    fn fired(&self, batch: &[u32], gates: &mut [f32]) -> Fired {
        self.units.add_biases(batch, gates);
        let mut fired = Fired::default();
        for (&neuron, &mut gate) in batch.iter().zip(gates) {
            (fired.neurons[fired.count], fired.gates[fired.count]) = (neuron, gate);
            // A NaN fires, and so reaches the output.
            fired.count += usize::from(!(self.units.activation.is_relu() && gate <= 0.0));
        }
        fired
    }

    /// Starts the pipeline at `batch`, with `next` to follow.
    fn start(&self, batch: &[u32], next: &[u32]) -> Fired {
        let gates = &mut [0.0; BATCH][..batch.len()];
        multiply_batch(self.units.gate, [batch, next], false, self.input, gates);
        self.fired(batch, gates)
    }

    /// Writes the outputs of the neurons that `fired` to `sum`, and returns those of the `next` batch that fire.
    ///
    /// Each row is prefetched one step before it is read: ups and downs during the next batch's gates,
    /// and the gates of the batch `after` that during the ups and downs.
    fn step(&self, mut fired: Fired, [next, after]: [&[u32]; 2], sum: &mut [f32], write: Write) -> Fired {
        let (kernels, Units { gate, up, down, .. }, upcoming) =
            (Kernels::best(), self.units, &mut Upcoming::before_sums());
        let (neurons, outputs) = (&fired.neurons[..fired.count], &mut fired.gates[..fired.count]);
        if let Some(up) = up {
            upcoming.push_picked(up, neurons);
        }
        if next.is_empty() {
            upcoming.flush();
        }
        upcoming.push_picked(down, neurons);
        upcoming.push_picked(gate, after);

        let gates = &mut [0.0; BATCH][..next.len()];
        (kernels.dots)(gate.pick(next), self.input, &mut Tile::single(gates), Write::Store, upcoming);
        let ups = &mut [1.0; BATCH][..neurons.len()];
        if let Some(up) = up {
            (kernels.dots)(up.pick(neurons), self.input, &mut Tile::single(ups), Write::Store, upcoming);
        }
        (kernels.activate)(self.units.activation, outputs, ups);
        if write == Write::Store || !neurons.is_empty() {
            (kernels.sums)(down.pick(neurons), 0, Factors::single(outputs), &mut Tile::single(sum), write, upcoming);
        }
        upcoming.flush();
        self.fired(next, gates)
    }
}

fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}
