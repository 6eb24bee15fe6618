//! Attention, beside plain arithmetic.

use half::f16;

use super::twins::{dot, products, transposed};
use super::{Bench, Measure, Table};
use crate::Result;
use crate::format::block::GROUP;
use crate::gpu::kernels::{Attention, BatchRecord, BlockSearch, FloatRows, NARROWEST_TOKENS, RowRecord};
use crate::model::{AttentionSpec, CacheType, IndexerSpec, KvSource};
use crate::plan::{GEMV_TOKENS, MAX_SPLITS, PAGE_TOKENS, PITCH, cached_head_bytes};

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
    of_kind(bench, AttentionSpec::new(heads, kv_heads, head_size), span, sight, Extra::None)
}

/// Scores rise steeply along the context, so that the softmax must rescale what it has summed.
pub(super) fn of_kind(
    bench: &Bench,
    spec: AttentionSpec,
    (position, tokens): (usize, usize),
    sight: Sight,
    extra: Extra,
) -> Result<Measure> {
    let AttentionSpec { heads, kv_heads, head_size, .. } = spec;
    let has_sinks = extra == Extra::Sinks;
    let cache_type = if extra == Extra::QuantisedCache { CacheType::Q8_0 } else { CacheType::F16 };
    let sinks: Vec<_> = (0..heads).map(|head| if has_sinks { 3.0 * head as f32 } else { f32::NEG_INFINITY }).collect();
    let (length, width) = (position + tokens, heads * head_size);
    let context = (length + 1).next_multiple_of(PAGE_TOKENS);
    let mut queries = bench.random(tokens, width);
    queries.iter_mut().flat_map(|row| row.chunks_mut(head_size)).step_by(2).for_each(|head| head[0] = 16.0);
    let mut cache = bench.random(spec.appended_heads() * context, head_size);
    let mut stored = Vec::new();
    for (index, row) in cache.iter_mut().enumerate() {
        if index < kv_heads * context {
            row[0] += (index % context / 50 * 8) as f32;
        }
        if index % context >= length {
            row.fill(f32::NAN);
        }
        stored.push(store(row, cache_type));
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
        for head in stored.chunks(context) {
            pool.extend(head[page as usize * PAGE_TOKENS..][..PAGE_TOKENS].concat());
        }
    }
    let (window, indexer, page_tables) = match sight {
        Sight::All | Sight::Tree { .. } => (None, None, page_table),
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
        cache_type,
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
    let mut batch = BatchRecord::new(0, 0);
    batch.clear();
    batch.push((position..length).map(|it| RowRecord {
        position: it as u32,
        mask: sight.mask(it),
        ..RowRecord::default()
    }));
    bench.run(tokens, bench.kernels_for(batch, tokens)?.attend(&attention, &input))?;
    let (rows, pitch) = match tokens {
        ..=GEMV_TOKENS => (input.values, width.next_multiple_of(PITCH)),
        most if most <= NARROWEST_TOKENS => (attention.queries, width),
        _ => (attention.attended, width),
    };
    let result = FloatRows { rows, columns: width, pitch };
    Ok(Measure::of_worst(&bench.read(&result, tokens)?, &expected, bench.rounding(tokens)))
}

/// Rounds a `head` to what the cache can hold, and gives its bytes there.
fn store(head: &mut [f32], cache_type: CacheType) -> Vec<u8> {
    let (mut bytes, mut scales) = (Vec::new(), Vec::new());
    for group in head.chunks_mut(GROUP) {
        // A power of two keeps the values exact in f16.
        let largest = group.iter().map(|it| it.abs()).max_by(f32::total_cmp).unwrap_or(1.0);
        let scale = (largest / 127.0).log2().ceil().exp2();
        for value in group {
            if cache_type == CacheType::Q8_0 {
                let steps = (*value / scale).round();
                *value = steps * scale;
                bytes.push((steps as i8).cast_unsigned());
            } else {
                *value = f16::from_f32(*value).into();
                bytes.extend(f16::from_f32(*value).to_le_bytes());
            }
        }
        scales.extend(f16::from_f32(scale).to_le_bytes());
    }
    // An f16 head is already whole, and so loses the scales again.
    bytes.extend(scales);
    bytes.resize(cached_head_bytes(cache_type, head.len()), 0);
    bytes
}

/// What a check adds to the attention of its spec.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extra {
    None,
    Sinks,
    QuantisedCache,
}

/// Which positions a token sees.
#[derive(Clone, Copy)]
pub(super) enum Sight {
    All,
    Window(usize),
    Blocks(IndexerSpec),
    /// The positions from `root` on are a binary tree, level by level.
    Tree {
        root: usize,
    },
}

/// Blocks that fill several tiles of attention, and end within one.
pub(super) const SPARSE: IndexerSpec = IndexerSpec { heads: 1, head_size: 8, block_tokens: 4, top_blocks: 43 };

impl Sight {
    /// The words of the mask of the row at `position`.
    fn mask(self, position: usize) -> [u32; 4] {
        let mut words = [0; 4];
        if let Self::Tree { root } = self {
            let visible = self.visible(position);
            for back in (root..position).filter(|it| !visible.contains(it)).map(|it| position - it) {
                words[back / 32] |= 1 << (back % 32);
            }
        }
        words
    }

    fn visible(self, position: usize) -> Vec<usize> {
        match self {
            Self::All => (0..=position).collect(),
            Self::Window(window) => ((position + 1).saturating_sub(window)..=position).collect(),
            Self::Tree { root } => {
                let path = std::iter::successors(Some(position - root), |node| Some(node.checked_sub(1)? / 2));
                (0..root).chain(path.map(|node| root + node)).collect()
            }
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
