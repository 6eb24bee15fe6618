//! A text as the engine holds it.

use std::ops::Range;

use arrayvec::ArrayVec;

use crate::cpu::TreeMask;
use crate::kv::{OpenSequence, Scope, Token};
use crate::plan::MAX_CHUNK;

/// Some tokens, and the pages of those that have been computed.
#[derive(Debug)]
pub(super) struct Sequence {
    pub tokens: Vec<Token>,
    /// The tokens after so many are decoded.
    pub prompt_length: usize,
    pub scope: Scope,
    /// Whether it takes the rotations of a long text, in a model that has those.
    pub is_long: bool,
    /// Whether the classifiers select every neuron for it. Its scope must then be its own.
    pub exact: bool,
    /// See [`Prefix::trusted`](crate::kv::Prefix::trusted).
    pub trusted: usize,
    /// Whether it reuses no more than the `trusted` tokens.
    pub reuses_only_trusted: bool,
    /// The lengths at which other texts are likely to part from it. A recurrent state is saved at each.
    pub checkpoints: ArrayVec<usize, 2>,
    /// `None` before its first step, and while it is set aside.
    pub pages: Option<OpenSequence>,
    /// The positions that were last scheduled.
    pub chunk: Range<usize>,
    /// Whether only the highest of its next logits are needed.
    pub top_k_suffices: bool,
    /// The rows that follow its last token in the step under way. Each comes after its parent.
    pub guesses: Vec<Guess>,
    /// Where the last token of its chunk lay in the last batch.
    pub root_row: usize,
    /// Its text as the drafter has it.
    pub draft: Option<Box<Self>>,
}

/// A token that may follow a sequence. The rows of a tree count from its root, which is the last known token, so guess `i` is
/// row `i + 1`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Guess {
    pub token: u32,
    /// The row that it follows.
    pub parent: usize,
    pub mask: TreeMask,
}

impl Sequence {
    pub(super) fn new(tokens: Vec<Token>, scope: Scope, trusted: usize) -> Self {
        Self {
            prompt_length: tokens.len(),
            tokens,
            scope,
            is_long: false,
            exact: false,
            trusted,
            reuses_only_trusted: false,
            checkpoints: ArrayVec::new(),
            pages: None,
            chunk: 0..0,
            top_k_suffices: false,
            guesses: Vec::new(),
            root_row: 0,
            draft: None,
        }
    }

    /// Adds a guess after the row `parent`, and returns its own row.
    pub(super) fn guess(&mut self, token: u32, parent: usize) -> usize {
        let row = self.guesses.len() + 1;
        let parent_mask = parent.checked_sub(1).map_or(TreeMask::NONE, |index| self.guesses[index].mask);
        self.guesses.push(Guess { token, parent, mask: parent_mask.of_child(row - parent) });
        row
    }

    /// The row that guesses this `token` after the row `parent`.
    pub(super) fn row_of_guess(&self, token: u32, parent: usize) -> Option<usize> {
        Some(1 + self.guesses.iter().position(|guess| (guess.token, guess.parent) == (token, parent))?)
    }

    /// A row, and those that follow it with no branch between.
    pub(super) fn chain_from(&self, row: usize) -> Range<usize> {
        let following = (row..self.guesses.len()).take_while(|&index| self.guesses[index].parent == index);
        row..row + 1 + following.count()
    }

    /// The rows from one back to the root, without the root.
    pub(super) fn path_back_from(&self, row: usize) -> impl Iterator<Item = usize> {
        let parent = |row: &usize| Some(self.guesses[row.checked_sub(1)?].parent);
        std::iter::successors(Some(row), parent).take_while(|&row| row > 0)
    }

    pub(super) fn is_decoded(&self, position: usize) -> bool {
        position >= self.prompt_length || self.tokens[position].is_sketched
    }

    /// How many of the tokens that wait can make one segment. Its rows are all of one kind, and a sketched one is alone.
    pub(super) fn alike_rows(&self) -> usize {
        let are_decoded = self.is_decoded(self.computed());
        let is_alike = |&index: &usize| self.is_decoded(index) == are_decoded && !self.tokens[index].is_sketched;
        (self.computed()..self.tokens.len()).take(MAX_CHUNK).take_while(is_alike).count().max(1)
    }

    /// Whether it waits for one token, as a reply does.
    pub(super) fn is_decoding(&self) -> bool {
        self.computed() + 1 == self.tokens.len()
    }

    pub(super) fn is_open(&self) -> bool {
        self.pages.is_some()
    }

    /// How many of its tokens its pages hold.
    pub(super) fn computed(&self) -> usize {
        self.pages.as_ref().map_or(0, OpenSequence::length)
    }

    pub(super) fn is_computed(&self) -> bool {
        self.computed() == self.tokens.len()
    }
}
