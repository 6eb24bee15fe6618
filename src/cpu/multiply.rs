//! Matrices times one token (GEMV), or many (GEMM).

use std::ops::Range;

use super::activations::{ActivationsView, FEW_TOKENS};
use super::disjoint::Tile;
use super::kernels::Kernels;
use super::prefetch::Upcoming;
use super::stages::{Stage, Task, piece};
use super::{Activations, Disjoint, Pool, Rows, Write};

/// Writes `input` times each matrix to `out`, which is `[token][out_pitch]`, one matrix's outputs after another's.
#[allow(unsafe_code)]
pub(crate) fn multiply(
    pool: &Pool,
    rows: &[Rows<'_>],
    input: &Activations,
    out: &mut [f32],
    out_pitch: usize,
    write: Write,
) {
    let (input, out) = (input.view(), Disjoint::new(out));
    let blocks = Blocks::new(rows.iter().map(|matrix| matrix.rows), input.count);
    pool.run_stages(&[blocks.stage()], &|task| {
        let block = blocks.get(task);
        let first: usize = rows[..block.matrix].iter().map(|matrix| matrix.rows).sum();
        // SAFETY: blocks do not overlap, and each is run once.
        let mut tile = unsafe { out.tile(block.tokens.clone(), block.outputs(first), out_pitch) };
        block.multiply(rows[block.matrix], input, 0..input.columns, &mut tile, write);
    });
}

/// The rows of a block for a few tokens: only a cache line of outputs, so that threads finish together.
const ROWS_FOR_FEW: usize = 16;
/// The rows of a block for many tokens: few enough that its weights and activations stay in the second-level cache.
const ROWS_FOR_MANY: usize = 32;
const TOKENS: usize = 64;
/// The bytes by which prefetching runs ahead of the rows being read.
const LEAD_BYTES: usize = 4096;

/// Stacked matrices and their tokens, cut into blocks that threads take.
pub(super) struct Blocks<Heights> {
    heights: Heights,
    tokens: usize,
    block_rows: usize,
    row_blocks: usize,
}

impl<Heights: Iterator<Item = usize> + Clone> Blocks<Heights> {
    pub(super) fn new(heights: Heights, tokens: usize) -> Self {
        let block_rows = if tokens <= FEW_TOKENS { ROWS_FOR_FEW } else { ROWS_FOR_MANY };
        let row_blocks = heights.clone().map(|rows| rows.div_ceil(block_rows)).sum();
        Self { heights, tokens, block_rows, row_blocks }
    }

    pub(super) fn stage(&self) -> Stage {
        Stage::new(self.row_blocks * self.tokens.div_ceil(TOKENS))
    }

    pub(super) fn get(&self, task: Task) -> Block {
        let tokens = piece(task.item / self.row_blocks, TOKENS, self.tokens);
        let mut index = task.item % self.row_blocks;
        for (matrix, height) in self.heights.clone().enumerate() {
            let count = height.div_ceil(self.block_rows);
            if index < count {
                let rows = piece(index, self.block_rows, height);
                return Block { matrix, rows, tokens, follows: task.follows && index > 0, leads: task.leads };
            }
            index -= count;
        }
        unreachable!("every block lies in a matrix")
    }
}

/// Some rows of one matrix, for some tokens.
pub(super) struct Block {
    pub matrix: usize,
    pub rows: Range<usize>,
    pub tokens: Range<usize>,
    /// This thread ran the rows before these.
    follows: bool,
    /// This thread will probably run the rows after these.
    leads: bool,
}

impl Block {
    /// Where the block's outputs go, if its matrix's start at `first`.
    pub(super) fn outputs(&self, first: usize) -> Range<usize> {
        first + self.rows.start..first + self.rows.end
    }

    /// Multiplies a few tokens by the block's part of two matrices, whose rows alternate in `pairs`.
    pub(super) fn multiply_pairs(
        &self,
        pairs: Rows<'_>,
        input: ActivationsView<'_>,
        [evens, odds]: [&mut Tile<'_>; 2],
    ) {
        let both = Self { rows: 2 * self.rows.start..2 * self.rows.end, tokens: self.tokens.clone(), ..*self };
        let products = &mut [0.0; FEW_TOKENS * 2 * ROWS_FOR_FEW][..input.count * both.rows.len()];
        both.multiply(
            pairs,
            input,
            0..input.columns,
            &mut Tile::new(products, input.count, both.rows.len(), both.rows.len()),
            Write::Store,
        );
        for (token, products) in products.chunks(both.rows.len()).enumerate() {
            for ((even, odd), pair) in evens.line(token).iter_mut().zip(odds.line(token)).zip(products.as_chunks().0) {
                [*even, *odd] = *pair;
            }
        }
    }

    /// Multiplies the block's part of `matrix` by `columns` of its tokens.
    pub(super) fn multiply(
        &self,
        matrix: Rows<'_>,
        input: ActivationsView<'_>,
        columns: Range<usize>,
        out: &mut Tile<'_>,
        write: Write,
    ) {
        // Kernels read four rows at a time, so the lead is beyond those.
        let lead = 4 + LEAD_BYTES / matrix.row_bytes().max(1);
        let end = if self.leads { matrix.rows.min(self.rows.end + lead) } else { self.rows.end };
        let start = end.min(self.rows.start + lead);
        let mut upcoming = Upcoming::with_lead(lead * matrix.row_bytes());
        if !self.follows {
            upcoming.push_rows(matrix.slice(self.rows.start..start));
            upcoming.flush();
        }
        upcoming.push_rows(matrix.slice(start..end));
        let (rows, input) = (matrix.slice(self.rows.clone()).all(), input.slice(self.tokens.clone(), columns));
        (Kernels::best().dots)(rows, input, out, write, &mut upcoming);
    }
}
