//! The indexer of sparse attention, beside plain arithmetic.

use super::twins::{dot, rms_norm};
use super::{Bench, Measure, Table};
use crate::Result;
use crate::gpu::kernels::{BlockSearch, Indexer, RowRecord};
use crate::model::IndexerSpec;
use crate::plan::{PAGE_TOKENS, blocks_in_page, open_block_floats};

/// Heads of the published size. Then blocks that cross pages, under one head, so that half of the scores are equal at 0.
pub(super) const SHAPES: [IndexerSpec; 2] = [
    IndexerSpec { heads: 4, head_size: 128, block_tokens: 4, top_blocks: 3 },
    IndexerSpec { heads: 1, head_size: 24, block_tokens: 3, top_blocks: 5 },
];
const EPSILON: f32 = 1e-6;
/// The pairs of attention's heads. They are more than one indexer has, and fewer than the other.
const ROTATED_PAIRS: usize = 16;
/// The difference between two scores, as a share of the highest, below which rounding may change their order.
const CLOSE: f32 = 1e-5;

/// The projections and the rotations of a whole text.
struct Text {
    projected: Table,
    rotations: Table,
}

impl Text {
    fn finish(&self, head: &[f32], weights: &[f32], position: usize) -> Vec<f32> {
        let mut head = rms_norm(head, weights, EPSILON);
        for ([x, y], [cos, sin]) in head.as_chunks_mut().0.iter_mut().zip(self.rotations[position].as_chunks().0) {
            (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
        }
        head
    }

    /// The score of each whole block, for each token.
    fn scores(&self, spec: IndexerSpec, norms: &[Vec<f32>]) -> Table {
        let IndexerSpec { heads, head_size, block_tokens, .. } = spec;
        let key = |(block, tokens): (usize, &[Vec<f32>])| {
            let sums = (0..head_size).map(|at| tokens.iter().map(|token| token[heads * head_size + at]).sum::<f32>());
            let mean: Vec<_> = sums.map(|sum| sum / block_tokens as f32).collect();
            self.finish(&mean, &norms[1], block * block_tokens)
        };
        let keys: Table = self.projected.chunks_exact(block_tokens).enumerate().map(key).collect();
        let of_token = |(position, token): (usize, &Vec<f32>)| {
            let queries: Table =
                token.chunks(head_size).take(heads).map(|it| self.finish(it, &norms[0], position)).collect();
            let score = |key: &Vec<f32>| queries.iter().map(|query| dot(query, key).max(0.0)).sum();
            keys[..(position + 1) / block_tokens].iter().map(score).collect()
        };
        self.projected.iter().enumerate().map(of_token).collect()
    }
}

/// The positions that a token sees, or `None` if rounding could change them.
fn visible(spec: IndexerSpec, position: usize, scores: &[f32]) -> Option<Vec<usize>> {
    let mut blocks: Vec<_> = (0..scores.len()).collect();
    blocks.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    if let Some(&next) = blocks.get(spec.top_blocks) {
        let last = scores[blocks[spec.top_blocks - 1]];
        if last > 0.0 && last - scores[next] < CLOSE * scores[blocks[0]] {
            return None;
        }
    }
    blocks.truncate(spec.top_blocks);
    let is_visible = |block: usize| block == scores.len() || blocks.contains(&block);
    Some((0..=position).filter(|seen| is_visible(seen / spec.block_tokens)).collect())
}

/// Runs three batches that each have so many rows in their `segments`, and go on from the last. `in_parts` makes even these
/// short texts take two rounds, and several turns for a batch.
pub(super) fn in_passes(bench: &Bench, spec: IndexerSpec, segments: &[usize], in_parts: bool) -> Result<Measure> {
    const PASSES: usize = 3;
    let (tokens, norms) = (segments.iter().sum::<usize>(), bench.random(2, spec.head_size));
    let text = |rows: &usize| Text {
        projected: bench.random(PASSES * rows, spec.projected_width()),
        rotations: bench.random(PASSES * rows, 2 * ROTATED_PAIRS),
    };
    let texts: Vec<_> = segments.iter().map(text).collect();
    let scores: Vec<_> = texts.iter().map(|text| text.scores(spec, &norms)).collect();
    let table_length = (PASSES * tokens).div_ceil(PAGE_TOKENS);
    let mut search = BlockSearch::new(spec, table_length * PAGE_TOKENS);
    if in_parts {
        (search.span, search.scored_tokens) = (spec.top_blocks + 2, tokens.div_ceil(2));
    }

    // The pages lie in their pool backwards, and a sequence must not see what they held before.
    let pages = segments.len() * table_length;
    let page_tables: Vec<_> = (0..pages as u32).rev().collect();
    let slot = |sequence: usize, position: usize| {
        page_tables[sequence * table_length + position / PAGE_TOKENS] * PAGE_TOKENS as u32
            + (position % PAGE_TOKENS) as u32
    };
    let keys = bench.buffer(&vec![f32::NAN; pages * blocks_in_page(spec) * spec.head_size])?;
    let open_blocks = bench.buffer(&vec![f32::NAN; segments.len() * open_block_floats(spec)])?;
    for pass in 0..PASSES {
        let of_sequence =
            |(sequence, rows): (usize, &usize)| (pass * rows..(pass + 1) * rows).map(move |at| (sequence, at));
        let rows: Vec<_> = segments.iter().enumerate().flat_map(of_sequence).collect();
        let gather = |part: fn(&Text) -> &Table| {
            bench.source(&rows.iter().map(|&(sequence, at)| part(&texts[sequence])[at].clone()).collect::<Table>())
        };
        let indexer = Indexer {
            search,
            norms: bench.buffer(&norms.concat())?,
            epsilon: EPSILON,
            projected: gather(|text| &text.projected)?,
            rotations: gather(|text| &text.rotations)?,
            keys: keys.clone(),
            pool: 0,
            page_tables: bench.buffer(&page_tables)?,
            open_blocks: open_blocks.clone(),
            queries: bench.zeros(tokens * spec.heads * spec.head_size)?,
            scores: bench.zeros(tokens * search.blocks)?,
            candidates: bench.zeros(2 * tokens * search.candidates())?,
            visible: bench.zeros(tokens * search.visible_pitch())?,
        };
        let (kernels, extent) = bench.kernels_in_pass(segments, pass, |sequence, row| RowRecord {
            slots: [slot(sequence, row.position as usize), 0],
            page_table: (sequence * table_length) as u32,
            ..row
        })?;
        bench.run_over(&extent, kernels.select_blocks(&indexer, tokens))?;
        let lists = bench.gpu.read::<u32>(&indexer.visible)?;
        for (&(sequence, position), list) in rows.iter().zip(lists.chunks(search.visible_pitch())) {
            let Some(expected) = visible(spec, position, &scores[sequence][position]) else { continue };
            if expected.into_iter().zip(list).any(|(seen, &listed)| slot(sequence, seen) != listed) {
                return Ok(Measure::WRONG);
            }
        }
    }
    Ok(Measure::EXACT)
}
