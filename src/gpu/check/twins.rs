//! Each kernel beside plain arithmetic, on awkward sizes.

use half::f16;

use super::{Bench, Measure, Table};
use crate::Result;
use crate::format::block::{Format, GROUP, subnormal_row};
use crate::gpu::kernels::{Attention, BlockSearch, Epilogue, FloatRows, NARROWEST_TOKENS, Transform};
use crate::model::{AttentionSpec, CacheType, IndexerSpec};
use crate::plan::{GEMV_TOKENS, MAX_SPLITS, PAGE_TOKENS, PITCH, TOP_K_CAPACITY};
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

/// Scores rise steeply along the context, so that the softmax must rescale what it has summed.
pub(super) fn attention(
    bench: &Bench,
    (heads, kv_heads, head_size): (usize, usize, usize),
    (position, tokens): (usize, usize),
    sight: Sight,
) -> Result<Measure> {
    let (length, width) = (position + tokens, heads * head_size);
    let context = (length + 1).next_multiple_of(PAGE_TOKENS);
    let mut queries = bench.random(tokens, width);
    queries.iter_mut().flat_map(|row| row.chunks_mut(head_size)).step_by(2).for_each(|head| head[0] = 16.0);
    let mut cache = bench.random(2 * kv_heads * context, head_size);
    for (index, row) in cache.iter_mut().enumerate() {
        if index < kv_heads * context {
            row[0] += (index % context / 50 * 8) as f32;
        }
        row.iter_mut().for_each(|it| *it = if index % context < length { f16::from_f32(*it).into() } else { f32::NAN });
    }
    let attend = |token: usize, head: usize| {
        let [keys, values] = &[0, kv_heads].map(|first| -> Table {
            let own = &cache[(first + head / (heads / kv_heads)) * context..];
            sight.visible(position + token).into_iter().map(|seen| own[seen].clone()).collect()
        });
        let scores: Vec<_> =
            keys.iter().map(|key| dot(key, &queries[token][head * head_size..]) / (head_size as f32).sqrt()).collect();
        let top = scores.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = scores.iter().map(|score| (score - top).exp()).sum();
        products(&transposed(values), &[scores.iter().map(|score| (score - top).exp() / total).collect()]).remove(0)
    };
    let expected: Vec<Vec<f32>> =
        (0..tokens).map(|token| (0..heads).flat_map(|head| attend(token, head)).collect()).collect();

    // The pages lie in the pool backwards.
    let page_table: Vec<u32> = (0..(context / PAGE_TOKENS) as u32).rev().collect();
    let mut pool = Vec::new();
    for &page in &page_table {
        for head in cache.chunks(context) {
            pool.extend(
                head[page as usize * PAGE_TOKENS..][..PAGE_TOKENS].iter().flatten().map(|&it| f16::from_f32(it)),
            );
        }
    }
    let (window, indexer, page_tables) = match sight {
        Sight::All => (None, None, page_table),
        Sight::Window(window) => (Some(window), None, page_table),
        Sight::Blocks(indexer) => {
            let slot = |seen: usize| page_table[seen / PAGE_TOKENS] * PAGE_TOKENS as u32 + (seen % PAGE_TOKENS) as u32;
            let pitch = BlockSearch::new(indexer, context).visible_pitch();
            let list = |position| sight.visible(position).into_iter().map(slot).chain(std::iter::repeat(0)).take(pitch);
            (None, Some(indexer), (position..length).flat_map(list).collect())
        }
    };
    let attention = Attention {
        spec: AttentionSpec { heads, kv_heads, head_size, window, has_rope: true, has_gate: false, indexer },
        context,
        cache_type: CacheType::F16,
        queries: bench.buffer(&queries.concat())?,
        cache: bench.buffer(&pool)?,
        pool: 0,
        page_tables: bench.buffer(&page_tables)?,
        gates: None,
        attended: bench.zeros(tokens.max(GEMV_TOKENS * MAX_SPLITS) * width)?,
        split_weights: bench.zeros(2 * GEMV_TOKENS * MAX_SPLITS * heads)?,
    };
    let input = bench.input(tokens, width)?;
    bench.run(tokens, bench.kernels(position, tokens)?.attend(&attention, &input))?;
    let (rows, pitch) = match tokens {
        ..=GEMV_TOKENS => (input.values, width.next_multiple_of(PITCH)),
        most if most <= NARROWEST_TOKENS => (attention.queries, width),
        _ => (attention.attended, width),
    };
    let result = FloatRows { rows, columns: width, pitch };
    Ok(Measure::of_worst(&bench.read(&result, tokens)?, &expected, bench.rounding(tokens)))
}

/// Which positions a token sees.
#[derive(Clone, Copy)]
pub(super) enum Sight {
    All,
    Window(usize),
    Blocks(IndexerSpec),
}

/// Blocks that fill several tiles of attention, and end within one.
pub(super) const SPARSE: IndexerSpec = IndexerSpec { heads: 1, head_size: 8, block_tokens: 4, top_blocks: 43 };

impl Sight {
    fn visible(self, position: usize) -> Vec<usize> {
        match self {
            Self::All => (0..=position).collect(),
            Self::Window(window) => ((position + 1).saturating_sub(window)..=position).collect(),
            Self::Blocks(IndexerSpec { block_tokens, top_blocks, .. }) => {
                // The blocks are evenly spread, so each token sees others.
                let whole = (position + 1) / block_tokens;
                let firsts =
                    (0..whole.min(top_blocks)).map(|index| index * whole / whole.min(top_blocks) * block_tokens);
                firsts.flat_map(|first| first..first + block_tokens).chain(whole * block_tokens..position + 1).collect()
            }
        }
    }
}

pub(super) fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + (-value).exp())
}

pub(super) fn rms_norm(values: &[f32], weights: &[f32], epsilon: f32) -> Vec<f32> {
    let size = (dot(values, values) / values.len() as f32 + epsilon).sqrt();
    values.iter().zip(weights).map(|(value, weight)| value / size * weight).collect()
}
