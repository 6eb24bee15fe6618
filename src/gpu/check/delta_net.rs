//! The delta rule, beside plain arithmetic.

use super::recurrent::EPSILON;
use super::twins::{dot, sigmoid};
use super::{Bench, Measure, Table, recurrent};
use crate::Result;
use crate::model::{DeltaNetSpec, Mixer, RecurrentVectors};

/// Heads of the published size, heads that leave some of a team's threads idle, and the largest.
pub(super) const SHAPES: [DeltaNetSpec; 3] = [
    DeltaNetSpec {
        key_heads: 2,
        value_heads: 4,
        head_size: 128,
        taps: 4,
        cycles_key_heads: true,
        has_sigmoid_gate: false,
    },
    DeltaNetSpec {
        key_heads: 3,
        value_heads: 9,
        head_size: 40,
        taps: 5,
        cycles_key_heads: false,
        has_sigmoid_gate: true,
    },
    DeltaNetSpec {
        key_heads: 1,
        value_heads: 1,
        head_size: 256,
        taps: 2,
        cycles_key_heads: false,
        has_sigmoid_gate: false,
    },
];

/// Convolves and activates Q, K and V of a text's last token, and scales the queries and keys to a length of 1.
fn convolve(spec: DeltaNetSpec, weights: &[f32], text: &[Vec<f32>]) -> Table {
    let taps = || weights.chunks(spec.qkv_width()).rev().zip(text.iter().rev());
    let sums = (0..spec.qkv_width()).map(|channel| taps().map(|(tap, row)| tap[channel] * row[channel]).sum());
    let values: Vec<f32> = sums.map(|sum: f32| sum * sigmoid(sum)).collect();
    let scaled = |(index, head): (usize, &[f32])| {
        let length = if index < 2 * spec.key_heads { (dot(head, head) + 1e-6).sqrt() } else { 1.0 };
        head.iter().map(|value| value / length).collect()
    };
    values.chunks(spec.head_size).enumerate().map(scaled).collect()
}

/// The output for each projected token of a whole `text`.
fn outputs(spec: DeltaNetSpec, vectors: &RecurrentVectors<Vec<f32>>, epsilon: f32, text: &[Vec<f32>]) -> Table {
    let DeltaNetSpec { key_heads, value_heads, head_size, .. } = spec;
    let mut states = vec![vec![vec![0.0; head_size]; head_size]; value_heads];
    let mut outputs = vec![Vec::new(); text.len()];
    for (token, (row, out)) in text.iter().zip(&mut outputs).enumerate() {
        let heads = convolve(spec, &vectors.convolution, &text[..=token]);
        for (head, state) in states.iter_mut().enumerate() {
            let (query, key) = (&heads[spec.key_head_of(head)], &heads[key_heads + spec.key_head_of(head)]);
            let (beta, alpha) = (row[spec.beta_start() + head], row[spec.beta_start() + value_heads + head]);
            let decay = (vectors.decay[2 * head] * (alpha + vectors.decay[2 * head + 1]).exp().ln_1p()).exp();
            let mut recalled = Vec::new();
            for (line, value) in state.iter_mut().zip(&heads[2 * key_heads + head]) {
                let update = sigmoid(beta) * (value - decay * dot(line, key));
                for (held, key) in line.iter_mut().zip(key) {
                    *held = decay * *held + update * key;
                }
                recalled.push(dot(line, query) / (head_size as f32).sqrt());
            }
            let size = (dot(&recalled, &recalled) / head_size as f32 + epsilon).sqrt();
            let factors = vectors.norm.iter().zip(&row[spec.qkv_width() + head * head_size..]);
            let activated = |gate: f32| sigmoid(gate) * if spec.has_sigmoid_gate { 1.0 } else { gate };
            out.extend(recalled.iter().zip(factors).map(|(it, (weight, &gate))| it / size * weight * activated(gate)));
        }
    }
    outputs
}

/// Runs a batch with so many rows in each of its `segments`, and then another, which goes on from the states of the first.
pub(super) fn in_two_passes(bench: &Bench, spec: DeltaNetSpec, segments: &[usize]) -> Result<Measure> {
    // Some heads forget at once, and some hardly at all.
    let decay = (0..spec.value_heads).flat_map(|head| [-1.5, [-1.0, -7.0, 3.0][head % 3]]).collect();
    let convolution = bench.random(spec.taps, spec.qkv_width()).concat();
    let vectors = RecurrentVectors { convolution, decay, norm: bench.random(1, spec.head_size).concat() };
    let texts: Vec<_> = segments.iter().map(|rows| bench.random(2 * rows, spec.projected_width())).collect();
    let expected: Vec<_> = texts.iter().map(|text| outputs(spec, &vectors, EPSILON, text)).collect();

    recurrent::in_two_passes(bench, Mixer::DeltaNet(spec), &vectors, &texts, &expected)
}
