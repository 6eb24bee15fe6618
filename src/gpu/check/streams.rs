//! Several residual streams and the n-grams that join them, beside plain arithmetic.

use super::twins::{dot, rms_norm, sigmoid};
use super::{Bench, Measure, Table};
use crate::Result;
use crate::gpu::kernels::{FloatRows, Ngrams, Streams, Transform};
use crate::model::{NgramSpec, StreamsSpec};
use crate::plan::{GEMV_TOKENS, PITCH, ngram_history_places};

/// The published streams, and some whose size and rank leave threads idle. Each comes with its hidden size.
pub(super) const SHAPES: [(StreamsSpec, usize); 2] =
    [(StreamsSpec { count: 4, rank: 320 }, 2560), (StreamsSpec { count: 3, rank: 5 }, 96)];
const EPSILON: f32 = 1e-6;

/// Random streams for some tokens.
struct Case {
    streams: Streams,
    /// The low rank and the logits of the gains.
    low_rank: Table,
    /// The streams as they are, and once the block's output has joined them.
    before: Table,
    joined: Table,
}

impl Case {
    fn new(bench: &Bench, (spec, size): (StreamsSpec, usize), tokens: usize) -> Result<Self> {
        let [before, output, low_rank] =
            [spec.count * size, size, spec.rank + spec.count].map(|columns| bench.random(tokens, columns));
        let join = |token: usize, at: usize| {
            before[token][at] + 2.0 * sigmoid(low_rank[token][spec.rank + at / size]) * output[token][at % size]
        };
        let joined = (0..tokens).map(|token| (0..spec.count * size).map(|at| join(token, at)).collect()).collect();
        let streams = Streams {
            spec,
            values: bench.source(&before)?.rows,
            block_output: bench.source(&output)?,
            low_rank: FloatRows { columns: spec.rank, ..bench.source(&low_rank)? },
            normed: bench.zeros(tokens * spec.count * size)?,
        };
        Ok(Self { streams, low_rank, before, joined })
    }

    fn read_streams(&self, bench: &Bench) -> Result<Table> {
        let columns = self.streams.width();
        bench.read(&FloatRows { rows: self.streams.values.clone(), columns, pitch: columns }, self.before.len())
    }
}

/// The RMS norm of each stream of a `row`.
fn norms(row: &[f32], weights: &[f32], size: usize) -> Vec<f32> {
    row.chunks(size)
        .zip(weights.chunks(size))
        .flat_map(|(stream, weights)| rms_norm(stream, weights, EPSILON))
        .collect()
}

/// All that lies between the products of a hyper-connection, for a block and for the output head.
pub(super) fn connection(bench: &Bench, shape @ (spec, size): (StreamsSpec, usize), tokens: usize) -> Result<Measure> {
    let (case, kernels) = (Case::new(bench, shape, tokens)?, bench.kernels(0, tokens)?);
    let (streams, width) = (&case.streams, spec.count * size);
    let (weights, gates) = (bench.random(1, width).remove(0), bench.random(tokens, width));
    let mix = |(row, gates): (&Vec<f32>, &Vec<f32>)| {
        let gated: Vec<_> =
            norms(row, &weights, size).iter().zip(gates).map(|(it, &gate)| it * sigmoid(gate)).collect();
        (0..size).map(|column| gated[column..].iter().step_by(size).sum::<f32>() / spec.count as f32).collect()
    };
    let mixed: Table = case.joined.iter().zip(&gates).map(mix).collect();
    let mut expected = [case.joined.clone(), vec![vec![0.0; size]; tokens], mixed.clone(), mixed].concat();

    let (wide, narrow, rank) =
        (bench.input(tokens, width)?, bench.input(tokens, size)?, bench.input(tokens, spec.rank)?);
    let (gates, scratch) = (bench.source(&gates)?, bench.source(&vec![vec![f32::NAN; size]; tokens])?);
    let (mut calls, normed) = kernels.stream_norms(streams, &bench.buffer(&weights)?, EPSILON, &wide);
    calls.push(kernels.make_input(&streams.low_rank, &Transform::Silu, &rank));
    calls.extend(kernels.mix_into_input(streams, &normed, &gates, &scratch, &narrow));
    bench.run(tokens, calls)?;
    let mut actual = [case.read_streams(bench)?, bench.read(&streams.block_output, tokens)?].concat();
    let in_input = |rows, columns: usize| FloatRows { rows, columns, pitch: columns.next_multiple_of(PITCH) };
    actual.extend(bench.read(&if tokens <= GEMV_TOKENS { in_input(narrow.values, size) } else { scratch }, tokens)?);
    bench.run(tokens, [kernels.mix_into_output(streams, &normed, &gates)])?;
    actual.extend(bench.read(&streams.block_output, tokens)?);
    // Only a GEMV's input is sure to be in f32.
    if tokens <= GEMV_TOKENS {
        actual.extend(bench.read(&in_input(rank.values, spec.rank), tokens)?);
        expected.extend(case.low_rank.iter().map(|row| row[..spec.rank].iter().map(|&it| it * sigmoid(it)).collect()));
    }
    Ok(Measure::of_worst(&actual, &expected, bench.rounding(1)))
}

/// A token's n-gram value in each of its `streams`, gated. `projected` is the keys and then the value.
fn gated_values(streams: &[f32], projected: &[f32], weights: &[Vec<f32>], size: usize) -> Vec<f32> {
    let (keys, value) = projected.split_at(streams.len());
    let (keys, queries) = (norms(keys, &weights[0], size), norms(streams, &weights[1], size));
    let scores = keys.chunks(size).zip(queries.chunks(size)).map(|(key, query)| dot(key, query) / (size as f32).sqrt());
    let gates = scores.map(|score| sigmoid(score.signum() * score.abs().max(1e-6).sqrt()));
    gates.flat_map(|gate| value.iter().map(move |value| gate * value)).collect()
}

/// Runs a batch with so many rows in each of its `segments`, and then another, which goes on from the states of the first.
pub(super) fn ngrams(bench: &Bench, shape: (StreamsSpec, usize), segments: &[usize]) -> Result<Measure> {
    let spec = NgramSpec { layer: 0, longest: 3, heads_per_length: 1, row_width: 1, taps: 4, end_token: 0 };
    let (size, width, tokens) = (shape.1, shape.0.count * shape.1, segments.iter().sum());
    let (weights, taps) = (bench.random(3, width), bench.random(spec.taps, width));
    // A sequence must not see what its page held before.
    let histories = bench.buffer(&vec![f32::NAN; segments.len() * ngram_history_places(spec) * width])?;
    let mut inputs = vec![Table::new(); segments.len()];
    let (mut actual, mut expected) = (Table::new(), Table::new());
    for pass in 0..2 {
        let (case, projected) = (Case::new(bench, shape, tokens)?, bench.random(tokens, width + size));
        let sequences = segments.iter().enumerate().flat_map(|(sequence, &rows)| vec![sequence; rows]);
        for (token, sequence) in sequences.enumerate() {
            let gated = gated_values(&case.joined[token], &projected[token], &weights, size);
            inputs[sequence].push(norms(&gated, &weights[2], size));
            let seen = || taps.iter().rev().zip(inputs[sequence].iter().rev().step_by(spec.longest));
            let sums = (0..width).map(|at| seen().map(|(tap, input)| tap[at] * input[at]).sum::<f32>());
            let added = sums.zip(&gated).map(|(sum, gated)| gated + sum * sigmoid(sum));
            expected.push(added.zip(&case.before[token]).map(|(added, before)| added + before).collect());
        }
        let ngrams = Ngrams {
            spec,
            norms: bench.buffer(&weights.concat())?,
            convolution: bench.buffer(&taps.concat())?,
            epsilon: EPSILON,
            projected: bench.source(&projected)?,
            histories: histories.clone(),
        };
        let (kernels, extent) = bench.kernels_in_pass(segments, pass, |_, row| row)?;
        bench.run_over(&extent, kernels.add_ngrams(&ngrams, &case.streams))?;
        actual.extend(case.read_streams(bench)?);
    }
    Ok(Measure::of_worst(&actual, &expected, bench.rounding(1)))
}
