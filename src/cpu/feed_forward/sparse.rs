//! The feed-forward step for one token and a list of scattered neurons.
//!
//! The list is cut into batches, and each batch's sum is taken from zero. A thread adds the batches
//! of its own share to one running sum, in order. A stolen batch is set aside, and added in its place
//! at the end. So the result does not depend on who ran what, and few sums pass between cores.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Units;
use crate::cpu::activations::Tokens;
use crate::cpu::disjoint::Tile;
use crate::cpu::kernels::{Factors, Kernels};
use crate::cpu::memory::Aligned;
use crate::cpu::pool::Padded;
use crate::cpu::prefetch::Upcoming;
use crate::cpu::stages::{Stage, Task, piece};
use crate::cpu::{Disjoint, Pool, Write};
use crate::model::Activation;

/// Neurons in a batch: few, so that threads finish together.
const BATCH: usize = 8;
/// Batches that can be stolen from one share.
const STEALABLE: usize = 63;
/// Columns that one task adds up at the end.
const STRIP: usize = 256;

pub(super) struct PartialSums {
    /// `[thread][1 + STEALABLE][width]`: the running sum, then stolen batches from the last one back.
    values: Aligned<f32>,
    tallies: Vec<Padded<Tally>>,
}

/// What has happened to one share.
#[derive(Default)]
struct Tally {
    fired: AtomicUsize,
    stolen: AtomicUsize,
}

impl PartialSums {
    pub(super) fn new(width: usize, threads: usize) -> Self {
        let tallies = (0..threads).map(|_| Padded::default()).collect();
        Self { values: Aligned::new(threads * (1 + STEALABLE) * width), tallies }
    }
}

pub(super) struct Neurons<'a> {
    pub activation: Activation,
    pub units: Units<'a>,
    pub picked: &'a [u32],
    pub input: Tokens<'a>,
}

impl Neurons<'_> {
    /// Adds the neurons' outputs to `out`, and counts those that fired.
    pub(super) fn add_to(
        &self,
        pool: &Pool,
        sums: &mut PartialSums,
        out: &mut [f32],
        meanwhile: &mut dyn FnMut(),
    ) -> usize {
        let (width, threads) = (out.len(), pool.threads());
        assert!(threads <= sums.tallies.len(), "the scratch was made for this many threads");
        sums.tallies.fill_with(Padded::default);
        let (values, tallies, out) = (Disjoint::new(&mut sums.values), &sums.tallies, Disjoint::new(out));
        let batches = Stage { items: self.picked.len().div_ceil(BATCH), stealable: STEALABLE };
        let place = |owner: usize, slot: usize, columns: Range<usize>| {
            let start = (owner * (1 + STEALABLE) + slot) * width;
            start + columns.start..start + columns.end
        };

        let run_batch = |Task { item, owner, stolen, .. }| {
            let (share, Padded(tally)) = (batches.share(owner, threads), &tallies[owner]);
            let batch = |index| &self.picked[piece(index, BATCH, self.picked.len())];
            let next = if stolen || item + 1 == share.end { &[] } else { batch(item + 1) };
            let slot = if stolen { share.end - item } else { 0 };
            // SAFETY: only a share's owner uses its slot 0, and each stolen batch has a slot of its own.
            let sum = unsafe { values.slice(place(owner, slot, 0..width)) };
            let fired = self.run(batch(item), next, stolen || item == share.start, sum);
            tally.fired.fetch_add(fired, Relaxed);
            tally.stolen.fetch_add(usize::from(stolen), Relaxed);
        };
        let add_up = |columns: Range<usize>| {
            // SAFETY: strips do not overlap.
            let out = unsafe { out.slice(columns.clone()) };
            let total = &mut [0.0; STRIP][..columns.len()];
            for (owner, Padded(tally)) in tallies[..threads].iter().enumerate() {
                let stolen = tally.stolen.load(Relaxed);
                let running = (stolen < batches.share(owner, threads).len()).then_some(0);
                total.fill(0.0);
                for slot in running.into_iter().chain((1..=stolen).rev()) {
                    // SAFETY: the batches are finished.
                    add(total, unsafe { values.read(place(owner, slot, columns.clone())) });
                }
                add(out, total);
            }
        };
        pool.run_stages(&[batches, Stage::new(width.div_ceil(STRIP))], meanwhile, &|task| match task.stage {
            0 => run_batch(task),
            _ => add_up(piece(task.item, STRIP, width)),
        });
        tallies.iter().map(|Padded(tally)| tally.fired.load(Relaxed)).sum()
    }

    /// Adds one batch to `sum`, and prefetches the gates of the `next`. A `fresh` batch has had no
    /// such help, and overwrites `sum`.
    fn run(&self, batch: &[u32], next: &[u32], fresh: bool, sum: &mut [f32]) -> usize {
        let (kernels, Units { gate, up, down }) = (Kernels::best(), self.units);
        let upcoming = &mut Upcoming::default();
        let queue_gates = |upcoming: &mut Upcoming, neurons: &[u32]| {
            neurons.iter().for_each(|&neuron| upcoming.push(gate.row(neuron as usize)));
        };
        if fresh {
            queue_gates(upcoming, batch);
            upcoming.flush();
        }

        // Until a neuron is known to have fired, memory is kept busy with half of the next batch's gates.
        let (early, late) = next.split_at(next.len() / 2);
        queue_gates(upcoming, early);
        let (mut fired, mut outputs, mut count) = ([0; BATCH], [0.0; BATCH], 0);
        for half in batch.chunks(BATCH / 2) {
            let gates = &mut [0.0; BATCH / 2][..half.len()];
            (kernels.dots)(gate.pick(half), self.input, &mut Tile::single(gates), Write::Store, upcoming);
            for (&neuron, &mut value) in half.iter().zip(gates) {
                // A NaN fires, and so reaches the output.
                if self.activation == Activation::Relu && value <= 0.0 {
                    continue;
                }
                (fired[count], outputs[count]) = (neuron, value);
                count += 1;
                upcoming.push(up.row(neuron as usize));
                upcoming.push(down.row(neuron as usize));
            }
        }
        queue_gates(upcoming, late);

        let (fired, outputs, ups) = (&fired[..count], &mut outputs[..count], &mut [0.0; BATCH][..count]);
        (kernels.dots)(up.pick(fired), self.input, &mut Tile::single(ups), Write::Store, upcoming);
        (kernels.activate)(self.activation, outputs, ups);
        if fresh || count > 0 {
            let write = if fresh { Write::Store } else { Write::Add };
            (kernels.sums)(down.pick(fired), 0, Factors::single(outputs), &mut Tile::single(sum), write, upcoming);
        }
        upcoming.flush();
        count
    }
}

fn add(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
}
