//! The plain twin of every kernel.

use std::array::from_fn;
use std::ops::Range;

use super::{DeltaStep, Factors, Kernels, Write};
use crate::cpu::activations::{ActivationsView, QUAD, Quad};
use crate::cpu::disjoint::Tile;
use crate::cpu::prefetch::Upcoming;
use crate::cpu::rows::RowList;
use crate::format::block::{GROUP, QuantisedGroup, largest_magnitude, unpack};
use crate::model::Activation;

pub(super) const KERNELS: Kernels =
    Kernels { name: "scalar", dots, sums, quantise, activate, exponentiate, delta_rule, checksum };

fn weights(rows: RowList<'_>, row: usize, group: usize) -> [f32; GROUP] {
    let format = rows.format();
    if format.is_quantised() {
        return QuantisedGroup::decode(format, rows.row(row), rows.columns() / GROUP, group).weights();
    }
    let mut weights = [0.0; GROUP];
    unpack(format, &rows.row(row)[format.file_bytes(group * GROUP)..], &mut weights);
    weights
}

fn dots(rows: RowList<'_>, input: ActivationsView<'_>, out: &mut Tile<'_>, write: Write, _: &mut Upcoming) {
    assert_eq!(rows.columns(), input.columns, "rows are as long as their input");
    let groups = rows.columns().div_ceil(GROUP);
    for row in 0..rows.len() {
        for token in 0..input.count {
            let group_dot = |group: usize| -> f32 {
                if rows.format().is_quantised() {
                    let weights = QuantisedGroup::decode(rows.format(), rows.row(row), groups, group);
                    quantised_dot(&weights, &input.quads(token)[group / 4], group % 4)
                } else {
                    let values = &input.floats(token)[group * GROUP..];
                    weights(rows, row, group).iter().zip(values).map(|(weight, value)| weight * value).sum()
                }
            };
            write.apply(&mut out.line(token)[row], (0..groups).map(group_dot).sum());
        }
    }
}

fn quantised_dot(weights: &QuantisedGroup, quad: &Quad, group: usize) -> f32 {
    let dot = |weights: &[i8], values: [i8; 16]| {
        weights.iter().zip(values).map(|(&weight, value)| i32::from(weight) * i32::from(value)).sum::<i32>() as f32
    };
    let low = weights.scales[0] * dot(&weights.quants[..16], quad.low[group]);
    let high = weights.scales[1] * dot(&weights.quants[16..], quad.high[group]);
    let mins = weights.mins[0] * dot(&[1; 16], quad.low[group]) + weights.mins[1] * dot(&[1; 16], quad.high[group]);
    quad.scales[group][0] * (low + high - mins)
}

fn sums(rows: RowList<'_>, first: usize, factors: Factors<'_>, out: &mut Tile<'_>, write: Write, _: &mut Upcoming) {
    for token in 0..out.lines() {
        for (group, out) in (first / GROUP..).zip(out.line(token).chunks_mut(GROUP)) {
            let mut sums = [0.0; GROUP];
            for (row, factor) in factors.values[token * factors.pitch..][..rows.len()].iter().enumerate() {
                for (sum, weight) in sums.iter_mut().zip(weights(rows, row, group)) {
                    *sum += factor * weight;
                }
            }
            for (out, sum) in out.iter_mut().zip(sums) {
                write.apply(out, sum);
            }
        }
    }
}

fn quantise(values: &[f32], quads: &mut [Quad]) {
    for (values, quad) in values.as_chunks::<QUAD>().0.iter().zip(quads) {
        for (group, values) in values.as_chunks().0.iter().enumerate() {
            let scale = largest_magnitude(values) / 127.0;
            let inverse = if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 };
            let quant = |j: usize| (values[j] * inverse).round_ties_even() as i8;
            let (low, high): ([i8; 16], [i8; 16]) = (from_fn(quant), from_fn(|j| quant(j + 16)));
            quad.sums[group] = from_fn(|k| (4 * k..4 * k + 4).map(|j| i32::from(low[j]) + i32::from(high[j])).sum());
            (quad.low[group], quad.high[group], quad.scales[group]) = (low, high, [scale; 4]);
        }
    }
}

fn activate(activation: Activation, gates: &mut [f32], ups: &[f32]) {
    for (gate, up) in gates.iter_mut().zip(ups) {
        *gate = activation.output(*gate, *up);
    }
}

fn exponentiate(scores: &mut [f32], scale: f32, peak: &mut f32) -> f32 {
    // `max` skips a NaN, but the score itself stays one.
    *peak = scores.iter().fold(*peak, |peak, score| peak.max(score * scale));
    for score in scores.iter_mut() {
        *score = (*score * scale - *peak).exp();
    }
    scores.iter().sum()
}

fn delta_rule(matrix: &mut [f32], steps: &[DeltaStep<'_>], out: &mut [f32]) {
    delta_columns(matrix, steps, out, 0..out.len() / steps.len());
}

pub(super) fn delta_columns(matrix: &mut [f32], steps: &[DeltaStep<'_>], out: &mut [f32], columns: Range<usize>) {
    let size = out.len() / steps.len();
    for (step, out) in steps.iter().zip(out.chunks_exact_mut(size)) {
        for column in columns.clone() {
            let recalled: f32 = (0..size).map(|row| matrix[row * size + column] * step.key[row]).sum();
            let update = step.beta * (step.value[column] - step.decay * recalled);
            out[column] = 0.0;
            for row in 0..size {
                let held = &mut matrix[row * size + column];
                *held = step.decay * *held + step.key[row] * update;
                out[column] += *held * step.query[row];
            }
        }
    }
}

fn checksum(bytes: &[u8]) -> u32 {
    bytes.as_chunks().0.iter().fold(0, |sum, word| sum.wrapping_add(u32::from_le_bytes(*word)))
}
