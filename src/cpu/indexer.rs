//! The indexer of sparse attention, which chooses the positions that each token sees.

use std::ops::Range;

use super::activations::ActivationsView;
use super::attention::rotate;
use super::disjoint::Tile;
use super::kernels::Kernels;
use super::norms::normalise;
use super::prefetch::Upcoming;
use super::{Disjoint, LayerStates, Pool, Rows, Write};
use crate::format::block::{Format, GROUP};
use crate::model::{IndexerSpec, MAX_HEAD_SIZE, MAX_INDEXER_HEADS, Norm};
use crate::plan::{PAGE_TOKENS, open_block_places};

/// The tokens whose scores are held at once.
const SCORED_TOKENS: usize = 16;
/// The pages whose blocks a thread scores at a time.
const SCORED_PAGES: usize = 16;

/// One layer's indexer, for one sequence. The `norms` are those of [`IndexerWeights`](crate::model::IndexerWeights).
pub(crate) struct Indexer<'a> {
    pub spec: IndexerSpec,
    pub norms: &'a [f32],
    pub epsilon: f32,
    /// A page is `[block][key_pitch]`.
    pub keys: &'a mut LayerStates,
    pub page_table: &'a [u32],
}

impl Indexer<'_> {
    /// The size of a key, padded with zeros to whole groups.
    fn key_pitch(&self) -> usize {
        self.spec.head_size.next_multiple_of(GROUP)
    }

    /// Readies the queries of tokens from `position` on, and writes the key of each block that they finish.
    ///
    /// `projected` is `[token][projected_width]`, and `rotations` has a row for each token. `open_block` is
    /// `[position % places][key or rotations][head_size]`.
    pub(crate) fn append(
        &mut self,
        projected: &mut [f32],
        rotations: &[[f32; 2]],
        position: usize,
        open_block: &mut [f32],
    ) {
        let IndexerSpec { heads, head_size, block_tokens, .. } = self.spec;
        let tokens = projected.chunks_exact_mut(self.spec.projected_width());
        let (rotations, pitch) = (rotations.chunks_exact(rotations.len() / tokens.len()), self.key_pitch());
        let places = open_block_places(self.spec);
        let place_of = |position: usize| position % places * 2 * head_size..(position % places + 1) * 2 * head_size;
        for ((position, token), rotations) in (position..).zip(tokens).zip(rotations) {
            let (queries, key) = token.split_at_mut(heads * head_size);
            for query in queries.chunks_exact_mut(head_size) {
                normalise(query, Norm::Rms, self.norms, self.epsilon);
                rotate(query, rotations);
            }
            let (kept_key, kept_rotations) = open_block[place_of(position)].split_at_mut(head_size);
            kept_key.copy_from_slice(key);
            for (pair, rotation) in kept_rotations.as_chunks_mut().0.iter_mut().enumerate() {
                *rotation = rotations.get(pair).copied().unwrap_or([1.0, 0.0]);
            }
            if (position + 1).is_multiple_of(block_tokens) {
                let page = self.keys.page(self.page_table[position / PAGE_TOKENS]);
                let block_key = &mut page[position % PAGE_TOKENS / block_tokens * pitch..][..head_size];
                let first = position + 1 - block_tokens;
                block_key.fill(0.0);
                for member in first..=position {
                    for (sum, value) in block_key.iter_mut().zip(&open_block[place_of(member)]) {
                        *sum += value;
                    }
                }
                for sum in block_key.iter_mut() {
                    *sum /= block_tokens as f32;
                }
                normalise(block_key, Norm::Rms, &self.norms[head_size..], self.epsilon);
                rotate(block_key, open_block[place_of(first)][head_size..].as_chunks().0);
            }
        }
    }

    /// The blocks whose last positions lie in some `pages`, as far as the first `blocks` go.
    fn blocks_of(&self, pages: Range<usize>, blocks: usize) -> Range<usize> {
        let [first, end] =
            [pages.start, pages.end].map(|page| (page * PAGE_TOKENS / self.spec.block_tokens).min(blocks));
        first..end
    }

    /// Writes the rank of each of the first `blocks` that lies in some `pages`, for one token's `queries`.
    fn score(&self, queries: &[f32], pages: Range<usize>, blocks: usize, mut ranks: &mut [Rank]) {
        let (IndexerSpec { heads, head_size, .. }, columns) = (self.spec, self.key_pitch());
        let mut padded = [0.0; MAX_INDEXER_HEADS * MAX_HEAD_SIZE];
        for (padded, query) in padded.chunks_mut(MAX_HEAD_SIZE).zip(queries.chunks(head_size)) {
            padded[..head_size].copy_from_slice(query);
        }
        let queries = ActivationsView { floats: &padded, quads: &[], count: heads, columns, pitch: MAX_HEAD_SIZE };
        let mut products = [0.0; MAX_INDEXER_HEADS * PAGE_TOKENS];
        for page in pages {
            let own = self.blocks_of(page..page + 1, blocks);
            let bytes = bytemuck::cast_slice(self.keys.read_page(self.page_table[page]));
            let keys =
                Rows { bytes, format: Format::F32, columns, rows: own.len(), stride: size_of::<f32>() * columns };
            let out = &mut Tile::new(&mut products, heads, own.len(), PAGE_TOKENS);
            (Kernels::best().dots)(keys.all(), queries, out, Write::Store, &mut Upcoming::default());
            for (within, block) in own.enumerate() {
                let score: f32 = (0..heads).map(|head| products[head * PAGE_TOKENS + within].max(0.0)).sum();
                *ranks.split_off_first_mut().expect("each block has a rank") = (!score.abs().to_bits(), block as u32);
            }
        }
    }
}

/// A block's score, with its bits inverted, and its number. The least is the best.
type Rank = (u32, u32);

/// Scratch for choosing blocks.
pub(crate) struct BlockSelector {
    /// `[token][block]`
    ranks: Vec<Rank>,
}

impl BlockSelector {
    pub(crate) fn new(most_blocks: usize) -> Self {
        Self { ranks: vec![(0, 0); SCORED_TOKENS * most_blocks] }
    }

    /// Writes `masks`, which is `[token][page]` of a bit for each position that the token sees. The tokens are those that
    /// the `indexer` has appended from `position` on.
    #[allow(unsafe_code)]
    pub(crate) fn select(
        &mut self,
        pool: &Pool,
        indexer: &Indexer,
        projected: &[f32],
        position: usize,
        masks: &mut [u64],
    ) {
        let spec @ IndexerSpec { heads, head_size, block_tokens, top_blocks } = indexer.spec;
        let tokens = projected.len() / spec.projected_width();
        let (mask_pitch, rank_pitch) = (masks.len() / tokens, (position + tokens) / block_tokens);
        let runs = (position + tokens).div_ceil(SCORED_PAGES * PAGE_TOKENS);
        let (ranks, masks) = (Disjoint::new(&mut self.ranks), Disjoint::new(masks));
        let whole_blocks = |token: usize| (position + token + 1) / block_tokens;
        for first in (0..tokens).step_by(SCORED_TOKENS) {
            let count = SCORED_TOKENS.min(tokens - first);
            pool.for_each_chunk(runs * count, 1, |task| {
                let (run, within) = (task.start / count, task.start % count);
                let (blocks, start) = (whole_blocks(first + within), within * rank_pitch);
                let pages =
                    run * SCORED_PAGES..((run + 1) * SCORED_PAGES).min((blocks * block_tokens).div_ceil(PAGE_TOKENS));
                if blocks > top_blocks && !pages.is_empty() {
                    let own = indexer.blocks_of(pages.clone(), blocks);
                    let queries = &projected[(first + within) * spec.projected_width()..][..heads * head_size];
                    // SAFETY: one task has these blocks of this token.
                    indexer.score(queries, pages, blocks, unsafe { ranks.slice(start + own.start..start + own.end) });
                }
            });
            pool.for_each_chunk(count, 1, |task| {
                let (token, start) = (first + task.start, task.start * rank_pitch);
                // SAFETY: one task has a token's ranks and its masks.
                let (ranks, masks) = unsafe {
                    (
                        ranks.slice(start..start + whole_blocks(token)),
                        masks.slice(token * mask_pitch..(token + 1) * mask_pitch),
                    )
                };
                mark_visible(spec, position + token, ranks, masks);
            });
        }
    }
}

/// Sets the bits of the positions that the token at `position` sees. `ranks` has an entry for each whole block, which is
/// read only if they are too many.
fn mark_visible(spec: IndexerSpec, position: usize, ranks: &mut [Rank], masks: &mut [u64]) {
    if ranks.len() <= spec.top_blocks {
        masks.fill(u64::MAX);
        return;
    }
    masks.fill(0);
    let unfinished = ranks.len() * spec.block_tokens..position + 1;
    let (best, ..) = ranks.select_nth_unstable(spec.top_blocks);
    let firsts = best.iter().map(|&(_, block)| block as usize * spec.block_tokens);
    for visible in firsts.flat_map(|first| first..first + spec.block_tokens).chain(unfinished) {
        masks[visible / PAGE_TOKENS] |= 1 << (visible % PAGE_TOKENS);
    }
}
