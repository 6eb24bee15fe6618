//! SentencePiece as GGUF stores it: pieces with scores, and a token for each byte to fall back on. Gemma 4 has the same
//! pieces, but a list of merges in place of their scores.

use std::path::Path;

use ahash::{AHashMap, AHashSet};

use super::merge::{Join, Merger, Symbol};
use super::merge_list::MergeList;
use super::no_token_for;
use crate::Result;

/// Stands for a space inside a piece.
const SPACE: char = '▁';

pub(super) struct SentencePiece {
    pieces: AHashMap<Box<str>, Join>,
    /// The merges, if they and not the scores say which pieces are joined.
    merges: Option<MergeList>,
    /// The characters that some piece has just before a space. After any other, a space starts a word of its own.
    before_space: AHashSet<char>,
    unknown: Option<u32>,
}

impl SentencePiece {
    /// `pieces` are the (token, text, score) that plain text may become.
    pub(super) fn new<'a>(pieces: impl Iterator<Item = (u32, &'a str, f32)>, unknown: Option<u32>) -> Self {
        let mut model = Self { pieces: AHashMap::new(), merges: None, before_space: AHashSet::new(), unknown };
        model.pieces.reserve(pieces.size_hint().1.unwrap_or(0));
        for (token, text, score) in pieces {
            model.pieces.insert(text.into(), Join { rank: rank(score), token });
            let pairs = text.chars().zip(text.chars().skip(1));
            model.before_space.extend(pairs.filter(|&(_, second)| second == SPACE).map(|(first, _)| first));
        }
        model
    }

    /// Joins pieces in the order of `merges`, whatever their scores. `path` is for errors.
    pub(super) fn with_merges(mut self, path: &Path, merges: &[String]) -> Result<Self> {
        self.merges = Some(MergeList::new(path, merges, |text| self.token(text))?);
        Ok(self)
    }

    pub(super) fn encode(&self, text: &str, leading_space: bool, tokens: &mut Vec<u32>) -> Result<()> {
        let mut merger = Merger::default();
        let mut word = String::new();
        word.extend(leading_space.then_some(SPACE));
        for character in text.chars() {
            let character = if character == ' ' { SPACE } else { character };
            // No piece spans this cut, so it changes no token; it keeps the merge queue short.
            if character == SPACE && word.chars().next_back().is_some_and(|last| !self.before_space.contains(&last)) {
                self.encode_word(&word, &mut merger, tokens)?;
                word.clear();
            }
            word.push(character);
        }
        self.encode_word(&word, &mut merger, tokens)
    }

    fn encode_word(&self, word: &str, merger: &mut Merger, tokens: &mut Vec<u32>) -> Result<()> {
        let characters = word.char_indices().map(|(start, character)| {
            let end = start + character.len_utf8();
            Symbol { start, end, token: self.token(&word[start..end]) }
        });
        let join = |left: Symbol, right: Symbol| match &self.merges {
            Some(merges) => merges.join(left, right),
            None => self.pieces.get(&word[left.start..right.end]).copied(),
        };
        for symbol in merger.merge(characters, join) {
            match symbol.token {
                Some(token) => tokens.push(token),
                None => self.fall_back(&word[symbol.start..symbol.end], tokens)?,
            }
        }
        Ok(())
    }

    /// Spells a character in bytes or, failing that, as the unknown token.
    fn fall_back(&self, character: &str, tokens: &mut Vec<u32>) -> Result<()> {
        let bytes: Option<Vec<u32>> = character.bytes().map(|byte| self.token(&format!("<0x{byte:02X}>"))).collect();
        match (bytes, self.unknown) {
            (Some(bytes), _) => tokens.extend(bytes),
            (None, Some(unknown)) => tokens.push(unknown),
            (None, None) => return Err(no_token_for(character.chars().next().unwrap_or_default())),
        }
        Ok(())
    }

    fn token(&self, text: &str) -> Option<u32> {
        self.pieces.get(text).map(|piece| piece.token)
    }
}

/// Maps scores to integers, the highest score to the lowest.
fn rank(score: f32) -> u32 {
    // Adding zero turns -0 into +0. A negative float's bits already grow as it falls.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { (u32::MAX >> 1) - bits }
}

/// Appends the bytes that a piece stands for.
pub(super) fn decode_piece(piece: &str, bytes: &mut Vec<u8>) {
    let hex = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|hex| hex.len() == 2);
    match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
        Some(byte) => bytes.push(byte),
        None => bytes.extend(piece.replace(SPACE, " ").bytes()),
    }
}
