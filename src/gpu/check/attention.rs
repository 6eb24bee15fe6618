//! Attention, beside plain arithmetic.

use half::f16;

use super::twins::{dot, products, transposed};
use super::{Bench, Measure, Table};
use crate::Result;
use crate::gpu::kernels::{Attention, BlockSearch, FloatRows, NARROWEST_TOKENS};
use crate::model::{AttentionSpec, CacheType, IndexerSpec, KvSource};
use crate::plan::{GEMV_TOKENS, MAX_SPLITS, PAGE_TOKENS, PITCH};

/// The attention over a cache of latents of the published size.
pub(super) fn latent() -> AttentionSpec {
    AttentionSpec { kv_source: KvSource::Keys { value_size: 512 }, ..AttentionSpec::new(4, 1, 576) }
}

/// The usual attention, for so many `tokens` after `position` others.
pub(super) fn usual(
    bench: &Bench,
    (heads, kv_heads, head_size): (usize, usize, usize),
    span: (usize, usize),
    sight: Sight,
) -> Result<Measure> {
    of_kind(bench, AttentionSpec::new(heads, kv_heads, head_size), span, sight, false)
}

/// Scores rise steeply along the context, so that the softmax must rescale what it has summed.
pub(super) fn of_kind(
    bench: &Bench,
    spec: AttentionSpec,
    (position, tokens): (usize, usize),
    sight: Sight,
    has_sinks: bool,
) -> Result<Measure> {
    let AttentionSpec { heads, kv_heads, head_size, .. } = spec;
    let sinks: Vec<_> = (0..heads).map(|head| if has_sinks { 3.0 * head as f32 } else { f32::NEG_INFINITY }).collect();
    let (length, width) = (position + tokens, heads * head_size);
    let context = (length + 1).next_multiple_of(PAGE_TOKENS);
    let mut queries = bench.random(tokens, width);
    queries.iter_mut().flat_map(|row| row.chunks_mut(head_size)).step_by(2).for_each(|head| head[0] = 16.0);
    let mut cache = bench.random(spec.appended_heads() * context, head_size);
    for (index, row) in cache.iter_mut().enumerate() {
        if index < kv_heads * context {
            row[0] += (index % context / 50 * 8) as f32;
        }
        row.iter_mut().for_each(|it| *it = if index % context < length { f16::from_f32(*it).into() } else { f32::NAN });
    }
    let attend = |token: usize, head: usize| {
        let [keys, values] = &[0, spec.appended_heads() - kv_heads].map(|first| -> Table {
            let own = &cache[(first + head / (heads / kv_heads)) * context..];
            sight.visible(position + token).into_iter().map(|seen| own[seen].clone()).collect()
        });
        let scores: Vec<_> =
            keys.iter().map(|key| dot(key, &queries[token][head * head_size..]) * spec.score_scale).collect();
        let top = scores.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = scores.iter().map(|score| (score - top).exp()).sum::<f32>() + (sinks[head] - top).exp();
        products(
            &transposed(values)[..spec.value_size()],
            &[scores.iter().map(|score| (score - top).exp() / total).collect()],
        )
        .remove(0)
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
        spec: AttentionSpec { window, indexer, ..spec },
        rotations: None,
        sinks: has_sinks.then(|| bench.buffer(&sinks)).transpose()?,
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
    let width = spec.output_width();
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
