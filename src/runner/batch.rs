//! What one forward pass is asked for, and what it gives.

use std::ops::Range;

use crate::Result;
use crate::cpu::TreeMask;
use crate::kv::Token;
use crate::plan::POOLS;
use crate::text::{Candidate, Sampler};

/// What a back end takes in one batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchLimits {
    /// The most segments, and the most outputs.
    pub segments: usize,
    pub sharing: Sharing,
    /// The most rows of a tentative batch.
    pub tentative_rows: usize,
}

/// What may share a pass with a segment of several rows. Such segments together have at most the plan's chunk of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sharing {
    Nothing,
    /// Any segments, whose rows all count towards the chunk.
    WithinChunk,
    /// Any segments, of which those with one row come on top of the chunk.
    BesideChunk,
}

/// One token of a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub token: u32,
    /// The least predictor score, as a logit, at which a neuron runs. It is finite, since shaders may assume so.
    pub threshold: f32,
    /// Whether it belongs to a reply, and not to a prompt. Where neurons are skipped, the CPU back end sums in another
    /// order for such a row. The rows of a segment are all of one kind.
    pub is_decoded: bool,
    /// Whether a sketch may skip neurons for it. Such a row must be alone in its segment, except in a trial.
    pub is_sketched: bool,
    pub mask: TreeMask,
}

/// Neighbouring rows of one sequence.
pub(crate) struct Segment<'a> {
    /// Where they are in the batch.
    pub rows: Range<usize>,
    /// The place of the first in the cache. Outside a tree, that is its position in its sequence.
    pub position: usize,
    /// The sequence's tokens from its start: at least those before the rows, and any that later passes will take.
    pub text: &'a [Token],
    /// Whether the text takes the rotations of [`LongRope`](crate::model::LongRope), if the model has them.
    pub is_long: bool,
    /// The sequence's pages in each pool, up to that of the last row.
    pub page_tables: [&'a [u32]; POOLS],
    /// The page of [`STATE_POOL`](crate::plan::STATE_POOL) that holds its recurrent state, if the model has one. At position
    /// 0, what that page holds is ignored.
    pub state: Option<u32>,
}

/// A row whose logits are wanted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OutputRow {
    pub row: usize,
    /// Whether only the highest are needed.
    pub top_k_suffices: bool,
}

/// The rows of one forward pass. Its segments cover them in order, and each is of another sequence.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    pub rows: &'a [Row],
    pub segments: &'a [Segment<'a>],
    pub outputs: &'a [OutputRow],
    /// Whether some rows are guesses. Recurrent states then stay as they are, until the right rows are committed.
    pub is_tentative: bool,
    /// An MTP head's input: the [hidden state](super::Runner::append_hidden) before each row's token, `[row][streams_width]`.
    pub hidden: &'a [f32],
}

impl<'a> Batch<'a> {
    /// For a pass of the output head alone.
    pub(super) fn of_outputs(outputs: &'a [OutputRow]) -> Self {
        Self { rows: &[], segments: &[], outputs, is_tentative: false, hidden: &[] }
    }
}

/// What a pass says of the tokens that follow its outputs' rows.
pub(super) struct Outputs {
    /// `[output][vocab_size]`. An output's are stale unless its `top_k` is empty.
    pub logits: Vec<f32>,
    /// Each output's highest logits, if the back end picked them and found all its logits finite.
    pub top_k: Vec<Vec<Candidate>>,
}

impl Outputs {
    pub(super) fn logits_mut(&mut self, output: usize) -> &mut [f32] {
        let vocab_size = self.logits.len() / self.top_k.len();
        &mut self.logits[output * vocab_size..][..vocab_size]
    }
}

/// One output's part of the [`Outputs`].
#[derive(Clone, Copy)]
pub(crate) struct Scores<'a> {
    pub logits: &'a [f32],
    pub top_k: &'a [Candidate],
}

impl Scores<'_> {
    /// Chooses from the highest logits if only those were read back, and otherwise from all.
    pub(crate) fn sample(self, sampler: &mut Sampler, banned: &[u32]) -> Result<u32> {
        match self.top_k {
            [] => sampler.sample(self.logits, banned),
            top_k => sampler.sample_among(top_k, banned),
        }
    }
}
