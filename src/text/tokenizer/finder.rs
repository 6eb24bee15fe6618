//! Finds tokens that are spelt out whole in a text.

use std::ops::Range;
use std::path::Path;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};

use super::vocabulary::{Kind, Piece};
use crate::{Error, Result};

pub(super) struct Finder {
    automaton: AhoCorasick,
    /// The token for each of the automaton's patterns.
    tokens: Vec<u32>,
}

impl Finder {
    /// Looks for the pieces of the given `kinds`. `path` is for errors.
    pub(super) fn new(path: &Path, pieces: &[Piece], kinds: &[Kind]) -> Result<Self> {
        let wanted = pieces.iter().zip(0..).filter(|(piece, _)| kinds.contains(&piece.kind) && !piece.text.is_empty());
        let (patterns, tokens): (Vec<&str>, Vec<u32>) = wanted.map(|(piece, token)| (piece.text, token)).unzip();
        let automaton = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            // Quicker to build than a DFA, and small however long the tokens are.
            .kind(Some(AhoCorasickKind::NoncontiguousNFA))
            .build(patterns)
            .map_err(|error| Error::invalid_model(path, format!("its special tokens are too large: {error}")))?;
        Ok(Self { automaton, tokens })
    }

    /// The first token that starts at or after byte `from`; of two that start together, the longer.
    pub(super) fn find(&self, text: &str, from: usize) -> Option<(u32, Range<usize>)> {
        let found = self.automaton.find(Input::new(text).range(from..))?;
        Some((self.tokens[found.pattern()], found.range()))
    }

    /// The longest token at each byte where one starts, with that byte. They may overlap.
    pub(super) fn find_all(&self, text: &str) -> impl Iterator<Item = (u32, usize)> {
        let next = |from| self.find(text, from).map(|(token, range)| (token, range.start));
        std::iter::successors(next(0), move |&(_, start)| next(start + 1))
    }
}
