//! Feed-forward steps that read every neuron. Threads share the neurons, then the outputs, so no sum is split.
//!
//! The stages run one after another, and within a stage each task writes its own part of a buffer.
#![allow(unsafe_code)]

use super::{FeedForward, Selected, Units};
use crate::cpu::activations::{ActivationsView, FEW_TOKENS, QUAD};
use crate::cpu::disjoint::Tile;
use crate::cpu::kernels::{Factors, Kernels};
use crate::cpu::multiply::{Block, Blocks};
use crate::cpu::prefetch::Upcoming;
use crate::cpu::stages::{Stage, piece};
use crate::cpu::{Disjoint, Pool, Rows, Write, add_scaled, add_to_each};
use crate::format::block::Format;

/// Quads that one task quantises.
const QUADS_A_TASK: usize = 8;
/// The part of `down` by neuron that is decoded at once, for all tokens; it stays in the first-level cache.
const STRIP_COLUMNS: usize = 64;
const STRIP_NEURONS: usize = 64;

/// The outputs of neurons, as `[token][pitch]`.
struct Hidden<'a> {
    values: Disjoint<'a, f32>,
    ups: Disjoint<'a, f32>,
    pitch: usize,
}

impl<'a> Hidden<'a> {
    fn new(values: &'a mut [f32], ups: &'a mut [f32], pitch: usize) -> Self {
        Self { values: Disjoint::new(values), ups: Disjoint::new(ups), pitch }
    }

    /// Computes a block of `units`, whose neurons start at column `first`.
    ///
    /// # Safety
    /// Nothing else may use the block's part of the buffers while the result lives.
    unsafe fn compute(&self, units: &Units<'_>, first: usize, block: &Block, input: ActivationsView<'_>) -> Tile<'_> {
        let [mut gates, mut ups] = [&self.values, &self.ups].map(|buffer| {
            // SAFETY: the caller's promise.
            unsafe { buffer.tile(block.tokens.clone(), block.outputs(first), self.pitch) }
        });
        match units.up.and_then(|up| units.gate.interleaved(up)) {
            // One stream through memory is faster than two passes over every other row.
            Some(pairs) if input.count <= FEW_TOKENS => block.multiply_pairs(pairs, input, [&mut gates, &mut ups]),
            _ => {
                block.multiply(units.gate, input, 0..input.columns, &mut gates, Write::Store);
                match units.up {
                    Some(up) => block.multiply(up, input, 0..input.columns, &mut ups, Write::Store),
                    None => (0..ups.lines()).for_each(|line| ups.line(line).fill(1.0)),
                }
            }
        }
        for line in 0..gates.lines() {
            if let Some(bias) = units.gate_bias {
                add_to_each(gates.line(line), &bias[block.rows.clone()]);
            }
            if let Some(bias) = units.up_bias {
                add_to_each(ups.line(line), &bias[block.rows.clone()]);
            }
            (Kernels::best().activate)(units.activation, gates.line(line), ups.line(line));
        }
        gates
    }
}

pub(super) fn by_output(
    scratch: &mut FeedForward,
    pool: &Pool,
    runs: &[Units<'_>],
    weights: &[f32],
    input: ActivationsView<'_>,
    out: &mut [f32],
) {
    let padded = |run: &Units<'_>| run.gate.rows.next_multiple_of(QUAD);
    let (pitch, width) = (runs.iter().map(padded).sum::<usize>(), scratch.width);
    let len = input.count * pitch;
    let mut first = 0;
    for run in runs {
        for token in scratch.hidden[..len].chunks_exact_mut(pitch.max(1)) {
            token[first + run.gate.rows..first + padded(run)].fill(0.0);
        }
        first += padded(run);
    }
    scratch.pitch = pitch;
    let hidden = Hidden::new(&mut scratch.hidden, &mut scratch.ups, pitch);
    let (quads, out) = (Disjoint::new(&mut scratch.hidden_quads), Disjoint::new(out));
    let neurons = Blocks::new(runs.iter().map(|run| run.gate.rows), input.count);
    let outputs = Blocks::new(std::iter::once(width), input.count);

    let stages = [neurons.stage(), Stage::new((len / QUAD).div_ceil(QUADS_A_TASK)), outputs.stage()];
    pool.run_stages(&stages, &|task| match task.stage {
        0 => {
            let block = neurons.get(task);
            // SAFETY: blocks do not overlap.
            let mut values = unsafe {
                hidden.compute(&runs[block.matrix], runs[..block.matrix].iter().map(padded).sum(), &block, input)
            };
            for (line, token) in block.tokens.enumerate() {
                let Some(weight) = weights.get(block.matrix * input.count + token) else { break };
                for value in values.line(line) {
                    *value *= weight;
                }
            }
        }
        1 => {
            let part = piece(task.item, QUADS_A_TASK, len / QUAD);
            // SAFETY: the floats are finished, and pieces do not overlap.
            let (floats, quads) =
                unsafe { (hidden.values.read(part.start * QUAD..part.end * QUAD), quads.slice(part)) };
            (Kernels::best().quantise)(floats, quads);
        }
        _ => {
            let block = outputs.get(task);
            // SAFETY: the floats and quads are finished, and blocks do not overlap.
            let (floats, quads, mut out) = unsafe {
                let out = out.tile(block.tokens.clone(), block.outputs(0), width);
                (hidden.values.read(0..len), quads.read(0..len / QUAD), out)
            };
            let hidden = ActivationsView { floats, quads, count: input.count, columns: pitch, pitch };
            let mut first = 0;
            for (index, run) in runs.iter().enumerate() {
                block.multiply(run.down, hidden, first..first + run.gate.rows, &mut out, Write::Add);
                first += padded(run);
                let Some(bias) = run.down_bias else { continue };
                for (line, token) in block.tokens.clone().enumerate() {
                    add_scaled(out.line(line), weights[index * input.count + token], &bias[block.rows.clone()]);
                }
            }
        }
    });
}

pub(super) fn by_neuron(
    scratch: &mut FeedForward,
    pool: &Pool,
    units: Units<'_>,
    selected: Option<Selected<'_>>,
    input: ActivationsView<'_>,
    out: &mut [f32],
) {
    if input.count == 0 {
        return;
    }
    // The extra line keeps a power-of-two pitch from mapping all tokens to one cache set.
    let (pitch, width) = (units.gate.rows.next_multiple_of(16) + 16, scratch.width);
    scratch.pitch = pitch;
    let hidden = Hidden::new(&mut scratch.hidden, &mut scratch.ups, pitch);
    let (neurons, out) = (Blocks::new(std::iter::once(units.gate.rows), input.count), Disjoint::new(out));

    let stages = [neurons.stage(), Stage::new(width.div_ceil(STRIP_COLUMNS))];
    pool.run_stages(&stages, &|task| {
        if task.stage == 0 {
            let block = neurons.get(task);
            // SAFETY: blocks do not overlap.
            let mut values = unsafe { hidden.compute(&units, 0, &block, input) };
            let Some(selected) = selected else { return };
            for (line, token) in block.tokens.enumerate() {
                for (value, neuron) in values.line(line).iter_mut().zip(block.rows.clone()) {
                    *value = if selected(token, neuron) { *value } else { 0.0 };
                }
            }
        } else {
            let columns = piece(task.item, STRIP_COLUMNS, width);
            // SAFETY: the neurons are finished, and strips do not overlap.
            let (values, mut out) = unsafe {
                (hidden.values.read(0..input.count * pitch), out.tile(0..input.count, columns.clone(), width))
            };
            add_strip(units.down, columns.start, Factors { values, pitch }, &mut out);
        }
    });
}

/// Adds the scaled rows of `down`, from `first_column` on, to `out`.
fn add_strip(down: Rows<'_>, first_column: usize, factors: Factors<'_>, out: &mut Tile<'_>) {
    #[repr(align(64))]
    struct Decoded([[f32; STRIP_COLUMNS]; STRIP_NEURONS]);

    let (sums, columns, nothing) = (Kernels::best().sums, out.columns(), &mut Upcoming::default());
    let Decoded(decoded) = &mut Decoded([[0.0; STRIP_COLUMNS]; STRIP_NEURONS]);
    for first in (0..down.rows).step_by(STRIP_NEURONS) {
        let rows = STRIP_NEURONS.min(down.rows - first);
        for (neuron, weights) in (first..first + rows).zip(decoded.iter_mut()) {
            let (row, weights) = (down.slice(neuron..neuron + 1).all(), &mut Tile::single(&mut weights[..columns]));
            sums(row, first_column, Factors::single(&[1.0]), weights, Write::Store, nothing);
        }
        let bytes = bytemuck::cast_slice(decoded);
        let strip = Rows { bytes, format: Format::F32, columns, rows, stride: size_of::<[f32; STRIP_COLUMNS]>() };
        sums(strip.all(), 0, Factors { values: &factors.values[first..], ..factors }, out, Write::Add, nothing);
    }
}
