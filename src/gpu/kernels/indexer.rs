//! The indexer of sparse attention, which lists the positions that each token sees.

use super::{FULL_WORKGROUP, FloatRows, Kernels};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::IndexerSpec;
use crate::plan::{PAGE_TOKENS, blocks_in_page, open_block_places};

/// The threads of `indexer_scores`. They are few, so that one token makes many workgroups.
const SCORE_THREADS: usize = 64;
/// The most workgroups that score the blocks of a batch of a few tokens, and of each token of a prompt.
const FEW_SCORE_WORKGROUPS: usize = 1024;
const PROMPT_SCORE_WORKGROUPS: usize = 16;
/// The scores that one workgroup chooses among in the first of two rounds, if that is four times as many as it keeps.
const SPAN: usize = 4096;
/// The bytes of scores past which a batch's tokens take turns, and the fewest tokens in a turn.
const SCORE_BYTES: usize = 16 << 20;
const LEAST_SCORED_TOKENS: usize = 128;

/// The sizes of the search for a token's blocks, in a context of some length.
#[derive(Clone, Copy)]
pub(crate) struct BlockSearch {
    /// Its `top_blocks` are no more than the context has.
    pub spec: IndexerSpec,
    /// The most whole blocks that a token has, or 1.
    pub blocks: usize,
    /// The blocks that a workgroup takes in the first of two rounds. It is no less than `top_blocks`.
    pub span: usize,
    /// The most tokens whose scores are held at once.
    pub scored_tokens: usize,
}

impl BlockSearch {
    pub(crate) fn new(spec: IndexerSpec, context: usize) -> Self {
        let blocks = (context / spec.block_tokens).max(1);
        let spec = IndexerSpec { top_blocks: spec.top_blocks.min(blocks), ..spec };
        let scored_tokens = (SCORE_BYTES / size_of::<f32>() / blocks).max(LEAST_SCORED_TOKENS);
        Self { spec, blocks, span: SPAN.max(4 * spec.top_blocks), scored_tokens }
    }

    /// The entries in each token's list of slots.
    pub(crate) fn visible_pitch(&self) -> usize {
        self.spec.most_visible()
    }

    /// The most candidates that the first round leaves for a token.
    pub(crate) fn candidates(&self) -> usize {
        self.blocks.div_ceil(self.span) * self.spec.top_blocks
    }

    /// Gives a `call` what `lib/sparse.wgsl` needs.
    pub(super) fn with_list_sizes(&self, call: Call) -> Call {
        let call = call.number("BLOCK_TOKENS", self.spec.block_tokens).number("TOP_BLOCKS", self.spec.top_blocks);
        call.number("VISIBLE_PITCH", self.visible_pitch())
    }
}

/// One layer's indexer. The `norms` are those of [`IndexerWeights`](crate::model::IndexerWeights).
pub(crate) struct Indexer {
    pub search: BlockSearch,
    pub norms: Binding,
    pub epsilon: f32,
    /// The queries, and then the key.
    pub projected: FloatRows,
    /// The cosine and sine of each pair of attention's heads, with nothing between the rows.
    pub rotations: FloatRows,
    /// The key of each whole block, the pool of pages that they belong to, and each segment's pages in it.
    pub keys: Binding,
    pub pool: usize,
    pub page_tables: Binding,
    /// Each sequence's last keys, which include those of its unfinished block.
    pub open_blocks: Binding,
    /// Scratch.
    pub queries: Binding,
    pub scores: Binding,
    pub candidates: Binding,
    /// The result: `[token][visible_pitch]` of slots in the cache.
    pub visible: Binding,
}

impl Kernels<'_> {
    /// Adds the keys of up to so many `tokens` to those of their blocks, and lists the slots that each token sees.
    pub(crate) fn select_blocks(&self, indexer: &Indexer, tokens: usize) -> Vec<Call> {
        let search @ BlockSearch { spec, blocks, span, scored_tokens } = indexer.search;
        let call = |kernel, threads, label| {
            search
                .with_list_sizes(self.call(kernel, threads))
                .labelled(label)
                .number("HEADS", spec.heads)
                .number("HEAD_SIZE", spec.head_size)
                .number("PAGE_TOKENS", PAGE_TOKENS)
                .number("PAGE_BLOCKS", blocks_in_page(spec))
                .bind("page_tables", &indexer.page_tables)
                .bind("queries", &indexer.queries)
                .bind("keys", &indexer.keys)
                .bind("scores", &indexer.scores)
                .param("score_pitch", blocks)
                .bind("candidates", &indexer.candidates)
                .param("candidate_pitch", search.candidates())
                .param("span", span)
                .bind("visible", &indexer.visible)
        };
        let append = call("indexer_append", (spec.head_size / 2).next_power_of_two().max(64), "indexer keys")
            .number("ROTATED_PAIRS", indexer.rotations.pitch / 2)
            .number("PLACES", open_block_places(spec))
            .bind("rotations", &indexer.rotations.rows)
            .bind("projected", &indexer.projected.rows)
            .param("projected_pitch", indexer.projected.pitch)
            .bind("norm_weights", &indexer.norms)
            .param("epsilon", indexer.epsilon.to_bits() as usize)
            .bind("open_blocks", &indexer.open_blocks)
            .param("pool", indexer.pool);
        let mut calls = vec![append.grid(spec.heads + 1, Height::PerTokens(1))];

        let most_workgroups = if self.tokens.is_many() { PROMPT_SCORE_WORKGROUPS } else { FEW_SCORE_WORKGROUPS };
        let depth = if spec.head_size.is_multiple_of(32) { 8 } else { 2 };
        let score = call("indexer_scores", SCORE_THREADS, "block scores").number("DEPTH", depth);
        let select = call("indexer_select", FULL_WORKGROUP, "block choice");
        for first_token in (0..tokens).step_by(scored_tokens) {
            let height = if tokens <= scored_tokens {
                Height::PerTokens(1)
            } else {
                Height::Fixed(scored_tokens.min(tokens - first_token))
            };
            let in_turn = |call: &Call, width| call.clone().param("first_token", first_token).grid(width, height);
            calls.push(in_turn(&score, blocks.div_ceil(SCORE_THREADS).min(most_workgroups)));
            let has_heats = blocks > 2 * span;
            if has_heats {
                calls.push(in_turn(&select, blocks.div_ceil(span)).flag("HEATS", true));
            }
            calls.push(in_turn(&select, 1).flag("FINAL", has_heats));
        }
        calls
    }
}
