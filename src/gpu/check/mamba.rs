//! Mamba-2, beside plain arithmetic.

use super::recurrent::{self, EPSILON};
use super::twins::{dot, rms_norm, sigmoid};
use super::{Bench, Measure, Table};
use crate::Result;
use crate::model::{MambaSpec, Mixer, RecurrentVectors};

/// Heads of the published size, and states that leave some of a team's threads idle.
pub(super) const SHAPES: [MambaSpec; 2] = [
    MambaSpec { heads: 4, head_size: 64, groups: 2, state_size: 128, taps: 4 },
    MambaSpec { heads: 12, head_size: 8, groups: 12, state_size: 232, taps: 2 },
];

fn silu(value: f32) -> f32 {
    value * sigmoid(value)
}

/// The output for each projected token of a whole `text`.
fn outputs(spec: MambaSpec, vectors: &RecurrentVectors<Vec<f32>>, text: &[Vec<f32>]) -> Table {
    let MambaSpec { heads, head_size, groups, state_size, taps } = spec;
    let (weights, biases) = vectors.convolution.split_at(taps * spec.channels());
    let (mut lines, mut outputs) = (vec![vec![0.0; state_size]; spec.inner_width()], Table::new());
    for (token, row) in text.iter().enumerate() {
        let seen = || weights.chunks(spec.channels()).rev().zip(text[..=token].iter().rev());
        let convolve = |channel: usize| seen().map(|(tap, row)| tap[channel] * row[channel]).sum::<f32>();
        let convolved: Vec<_> = (0..spec.channels()).map(|channel| silu(convolve(channel) + biases[channel])).collect();
        let (inputs, shared) = convolved.split_at(spec.inner_width());
        let mut gated = Vec::new();
        for (index, (line, input)) in lines.iter_mut().zip(inputs).enumerate() {
            let (head, group) = (index / head_size, index / head_size / (heads / groups));
            let [rate, bias, skip, _] = vectors.decay.as_chunks().0[head];
            let step = (row[spec.time_step_start() + head] + bias).exp().ln_1p();
            for (held, write) in line.iter_mut().zip(&shared[group * state_size..]) {
                *held = (rate * step).exp() * *held + step * input * write;
            }
            let read = dot(line, &shared[(groups + group) * state_size..]) + skip * input;
            gated.push(read * silu(row[spec.channels() + index]));
        }
        let by_group = gated.chunks(gated.len() / groups).zip(vectors.norm.chunks(gated.len() / groups));
        outputs.push(by_group.flat_map(|(values, weights)| rms_norm(values, weights, EPSILON)).collect());
    }
    outputs
}

/// Runs a batch with so many rows in each of its `segments`, and then another, which goes on from the states of the first.
pub(super) fn in_two_passes(bench: &Bench, spec: MambaSpec, segments: &[usize]) -> Result<Measure> {
    // Some heads forget at once, and some hardly at all.
    let decay = (0..spec.heads).flat_map(|head| [-1.5, [-1.0, -4.0, 3.0][head % 3], 0.3 * head as f32, 0.0]).collect();
    let convolution = bench.random(spec.taps + 1, spec.channels()).concat();
    let vectors = RecurrentVectors { convolution, decay, norm: bench.random(1, spec.inner_width()).concat() };
    let texts: Vec<_> = segments.iter().map(|rows| bench.random(2 * rows, spec.projected_width())).collect();
    let expected: Vec<_> = texts.iter().map(|text| outputs(spec, &vectors, text)).collect();
    recurrent::in_two_passes(bench, Mixer::Mamba(spec), &vectors, &texts, &expected)
}
