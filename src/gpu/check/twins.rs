//! Each kernel beside plain arithmetic, on awkward sizes.

use super::{Bench, Measure, Table};
use crate::Result;
use crate::format::block::{Format, GROUP, subnormal_row};
use crate::gpu::kernels::{Epilogue, Transform};
use crate::plan::{GEMV_TOKENS, TOP_K_CAPACITY};
use crate::text::{Candidate, TOP_K_LOGITS};

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

pub(crate) fn products(weights: &[Vec<f32>], inputs: &[Vec<f32>]) -> Table {
    inputs.iter().map(|input| weights.iter().map(|row| dot(row, input)).collect()).collect()
}

pub(super) fn transposed(rows: &[Vec<f32>]) -> Table {
    (0..rows[0].len()).map(|column| rows.iter().map(|row| row[column]).collect()).collect()
}

/// An odd number of blocks, or for floats no whole group.
pub(super) fn awkward_columns(format: Format) -> usize {
    if format.is_quantised() { format.block_weights() * if format.block_weights() < 256 { 37 } else { 5 } } else { 203 }
}

pub(super) fn gemv(bench: &Bench, format: Format, tokens: usize) -> Result<Measure> {
    let (rows, weights) = bench.matrix(format, 131, awkward_columns(format))?;
    let inputs = bench.activations(tokens, rows.layout.columns);
    Ok(Measure::of_worst(&bench.matmul(&rows, &inputs)?, &products(&weights, &inputs), bench.rounding(tokens)))
}

/// As `gemv`, for weights whose f16 values are all subnormal, as most of a real Q6_K tensor's scales are.
pub(super) fn subnormal_gemv(bench: &Bench, format: Format, tokens: usize) -> Result<Measure> {
    let columns = awkward_columns(format);
    let file_rows: Vec<_> = (0..131).map(|_| subnormal_row(format, columns, &mut bench.rng.borrow_mut())).collect();
    let (rows, weights) = bench.pack(format, columns, &file_rows)?;
    let inputs = bench.activations(tokens, columns);
    Ok(Measure::of_worst(&bench.matmul(&rows, &inputs)?, &products(&weights, &inputs), bench.rounding(tokens)))
}

/// A few tokens get the very bits that each gets alone, from rows that take several steps.
pub(super) fn batched_gemv(bench: &Bench, format: Format) -> Result<Measure> {
    let (rows, _) = bench.matrix(format, 13, 5 * awkward_columns(format))?;
    let inputs = bench.random(GEMV_TOKENS - 1, rows.layout.columns);
    let alone = inputs.chunks(1).map(|input| Ok(bench.matmul(&rows, input)?.remove(0))).collect::<Result<Table>>()?;
    Ok(Measure::of_worst(&bench.matmul(&rows, &inputs)?, &alone, 0.0))
}

/// For many tokens.
pub(super) fn gemv_transposed(bench: &Bench, format: Format, tokens: usize) -> Result<Measure> {
    let columns = awkward_columns(format).next_multiple_of(GROUP);
    let ((rows, weights), factors) = (bench.matrix(format, 101, columns)?, bench.random(tokens, 101));
    let (kernels, input) = (bench.kernels(0, tokens)?, bench.input(tokens, 101)?);
    let out = bench.source(&vec![vec![0.0; columns]; tokens])?;
    let make_input = kernels.make_input(&bench.source(&factors)?, &Transform::None, &input);
    bench.run(tokens, [make_input, kernels.transposed_matmul(&rows, &input, Epilogue::Add(&out))])?;
    Ok(Measure::of_worst(
        &bench.read(&out, tokens)?,
        &products(&transposed(&weights), &factors),
        bench.rounding(tokens),
    ))
}

/// The highest of a large vocabulary's logits, and no gap among them.
pub(super) fn top_k(bench: &Bench) -> Result<Measure> {
    let logits = bench.random(1, 151_937).remove(0);
    Ok(if top_k_of(bench, &logits)?.is_some_and(|it| is_top(it, &logits)) { Measure::EXACT } else { Measure::WRONG })
}

/// `None` if the kernel says that its list is of no use.
pub(crate) fn top_k_of(bench: &Bench, logits: &[f32]) -> Result<Option<Vec<Candidate>>> {
    let (out, source) = (bench.zeros(2 + 2 * TOP_K_CAPACITY)?, bench.source(&[logits.to_vec()])?);
    bench.run(1, [bench.kernels(0, 1)?.top_k(&source.rows, logits.len(), &out)])?;
    let entries = bench.gpu.read::<Candidate>(&out)?;
    Ok(entries[1..].get(..entries[0].token as usize).map(<[_]>::to_vec))
}

pub(crate) fn is_top(mut listed: Vec<Candidate>, logits: &[f32]) -> bool {
    let bar = listed.iter().map(|it| it.logit).fold(f32::MAX, f32::min);
    listed.sort_by_key(|it| it.token);
    let expected = (0..).zip(logits.iter().copied()).filter(|it| it.1 >= bar);
    listed.len() >= TOP_K_LOGITS.min(logits.len()) && listed.iter().map(|it| (it.token, it.logit)).eq(expected)
}

pub(super) fn copy(bench: &Bench) -> Result<Measure> {
    let words: Vec<u32> = (1..=4 * 40_001).collect();
    let to = bench.zeros(words.len() + 4)?;
    bench.run(1, [bench.kernels(0, 1)?.copy(&bench.buffer(&words)?, &to)])?;
    Ok(if bench.gpu.read::<u32>(&to)? == [&words[..], &[0; 4]].concat() { Measure::EXACT } else { Measure::WRONG })
}

pub(super) fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + (-value).exp())
}

pub(super) fn rms_norm(values: &[f32], weights: &[f32], epsilon: f32) -> Vec<f32> {
    let size = (dot(values, values) / values.len() as f32 + epsilon).sqrt();
    values.iter().zip(weights).map(|(value, weight)| value / size * weight).collect()
}
