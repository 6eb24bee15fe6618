//! The staged lane: threads copy cold weights into an upload buffer.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use wgpu::WriteOnly;

use super::disk::Reading;
use crate::Result;
use crate::cpu::{self, Activations, Pool, copy_streaming, multiply_listed};
use crate::plan::{Parts, RowLayout, Units, WHOLE_SHARE};

/// What a thread copies before it asks for more.
const JOB_BYTES: usize = 32 << 10;
/// Neurons go in at least this many slices, so that one uploads while the next is gathered.
const LEAST_SLICES: usize = 2;

/// Fills the start of `out` with `source`, and returns its length. The calling thread runs `meanwhile` first.
pub(crate) fn stage(
    pool: &Pool,
    mut out: WriteOnly<[u8]>,
    source: &[u8],
    meanwhile: &mut (dyn FnMut() + Send),
) -> usize {
    let jobs = source.chunks(JOB_BYTES).map(|part| (take(&mut out, part.len()), part));
    share_out(pool, jobs, |(out, part)| copy_streaming(out, part), meanwhile);
    source.len()
}

/// Copies between two ranges of RAM of the same length.
pub(crate) fn copy_in_parallel(pool: &Pool, out: &mut [u8], source: &[u8]) {
    let jobs = out.chunks_mut(JOB_BYTES).zip(source.chunks(JOB_BYTES));
    share_out(pool, jobs, |(out, part)| out.copy_from_slice(part), &mut || ());
}

/// As [`stage`], for all that is being read from disk.
pub(crate) fn stage_from_disk(pool: &Pool, mut out: WriteOnly<[u8]>, mut reading: Reading) -> Result<usize> {
    let mut staged = 0;
    while let Some((_, bytes)) = reading.next_items()? {
        staged += stage(pool, take(&mut out, bytes.len()), bytes, &mut || ());
    }
    Ok(staged)
}

fn take<'a>(out: &mut WriteOnly<'a, [u8]>, bytes: usize) -> WriteOnly<'a, [u8]> {
    out.split_off(..bytes).expect("the plan makes room for all that is staged")
}

/// Some of the neurons that fired, as they are uploaded: their number, their gates, then each one's other rows.
pub(crate) struct FiredSlice {
    /// Its part of the neurons that fired.
    parts: Parts,
    /// The most neurons that it can hold.
    pub capacity: usize,
    /// The rows in the units that they come from.
    up: Option<RowLayout>,
    down: RowLayout,
}

impl FiredSlice {
    pub(crate) const GATES_START: usize = 16;

    /// Slices that each fit in `slot_bytes`, even if all of the lane's `parts` of `units` fire.
    pub(crate) fn cover(units: &Units, parts: Parts, slot_bytes: usize) -> Vec<Self> {
        // Rounding can add one neuron to the lane's parts, and one to a slice.
        let most = (parts.of(units.neurons()).len() + 1).min(units.neurons());
        // The gate row that stays behind leaves room for the gate's value, and for the header.
        let room = slot_bytes / units.gate.stride;
        let whole = WHOLE_SHARE;
        let step = if most <= room { whole } else { (room - 1) * whole / most }.min(whole.div_ceil(LEAST_SLICES));
        let slice = |begin: usize| Self {
            parts: Parts { begin, end: whole.min(begin + step), lead: 0 },
            capacity: (most * step).div_ceil(whole),
            up: units.up,
            down: units.down,
        };
        (0..whole).step_by(step).map(slice).collect()
    }

    fn rows_start(&self) -> usize {
        (Self::GATES_START + 4 * self.capacity).next_multiple_of(16)
    }

    /// The bytes of a neuron that follow its gate row.
    fn rest(&self) -> Range<usize> {
        self.up.unwrap_or(self.down).start..self.down.stride
    }

    /// Of the up and down rows, once they are uploaded.
    pub(crate) fn layouts(&self) -> (Option<RowLayout>, RowLayout) {
        let moved = |it: RowLayout| {
            let start = self.rows_start() + it.start - self.rest().start;
            RowLayout { rows: self.capacity, start, stride: self.rest().len(), ..it }
        };
        (self.up.map(moved), moved(self.down))
    }
}

/// The picked neurons that fire. The threads read each gate row where it lies, so only the rest crosses the bus.
pub(crate) struct Fired {
    neurons: Vec<u32>,
    gates: Vec<f32>,
}

impl Fired {
    pub(crate) fn new(neurons: usize) -> Self {
        Self { neurons: Vec::with_capacity(neurons), gates: Vec::with_capacity(neurons) }
    }

    pub(crate) fn len(&self) -> usize {
        self.neurons.len()
    }

    pub(crate) fn clear(&mut self) {
        self.neurons.clear();
        self.gates.clear();
    }

    pub(crate) fn find(&mut self, pool: &Pool, units: cpu::Units, picked: &[u32], input: &Activations) {
        self.gates.resize(picked.len(), 0.0);
        multiply_listed(pool, units.gate, picked, input, &mut self.gates);
        units.add_biases(picked, &mut self.gates);
        let fires = |gate: &f32| units.activation.apply(*gate) != 0.0;
        self.neurons.clear();
        self.neurons.extend(picked.iter().zip(&self.gates).filter(|(_, gate)| fires(gate)).map(|(neuron, _)| neuron));
        self.gates.retain(fires);
        // The kernel for the up rows is the one that activates.
        if units.up.is_none() {
            self.gates.iter_mut().for_each(|gate| *gate = units.activation.apply(*gate));
        }
    }

    /// As [`stage`], for a slice of these neurons. `source` is the place of their units.
    pub(crate) fn stage(
        &self,
        pool: &Pool,
        mut out: WriteOnly<[u8]>,
        source: &[u8],
        slice: &FiredSlice,
        meanwhile: &mut (dyn FnMut() + Send),
    ) -> usize {
        let entries = slice.parts.of(self.len());
        let (neurons, gates) = (&self.neurons[entries.clone()], bytemuck::cast_slice(&self.gates[entries]));
        let mut header = take(&mut out, slice.rows_start());
        header.slice(..4).copy_from_slice(&(neurons.len() as u32).to_ne_bytes());
        header.slice(FiredSlice::GATES_START..FiredSlice::GATES_START + gates.len()).copy_from_slice(gates);

        let Range { start, end: stride } = slice.rest();
        let record = stride - start;
        let jobs = neurons.chunks(JOB_BYTES.div_ceil(record)).map(|some| (take(&mut out, some.len() * record), some));
        let gather = |(mut out, some): (WriteOnly<[u8]>, &[u32])| {
            for &neuron in some {
                copy_streaming(take(&mut out, record), &source[neuron as usize * stride + start..][..record]);
            }
        };
        share_out(pool, jobs, gather, meanwhile);
        slice.rows_start() + neurons.len() * record
    }
}

/// Each thread takes the next job until none is left.
pub(super) fn share_out<Job>(
    pool: &Pool,
    jobs: impl Iterator<Item = Job> + Send,
    work: impl Fn(Job) + Sync,
    meanwhile: &mut (dyn FnMut() + Send),
) {
    let (jobs, meanwhile) = (Mutex::new(jobs), Mutex::new(meanwhile));
    let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
    pool.run(&|thread| {
        if thread == 0 {
            meanwhile.lock().unwrap_or_else(PoisonError::into_inner)();
        }
        std::iter::from_fn(next).for_each(&work);
    });
}
