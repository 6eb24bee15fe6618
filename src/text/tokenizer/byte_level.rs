//! Byte-level BPE, as in GPT-2: split into words by a rule, then merge each word's bytes in the order of a list.

use std::path::Path;

use ahash::AHashMap;

use super::merge::{Merger, Symbol};
use super::merge_list::MergeList;
use super::no_token_for;
use super::split::{Rule, Splitter};
use crate::Result;

pub(super) struct ByteLevel {
    splitter: Splitter,
    byte_tokens: Box<[Option<u32>; 256]>,
    merges: MergeList,
    /// Words that are taken whole, whatever the merges would make of them. Empty unless the rule asks for that.
    whole_words: AHashMap<Box<[u8]>, u32>,
}

impl ByteLevel {
    /// `pieces` are the (token, text) that plain text may become. `path` is for errors.
    pub(super) fn new<'a>(
        path: &Path,
        rule: &Rule,
        pieces: impl Iterator<Item = (u32, &'a str)>,
        merges: &[String],
    ) -> Result<Self> {
        let mut tokens = AHashMap::with_capacity(pieces.size_hint().1.unwrap_or(0));
        tokens.extend(pieces.map(|(token, text)| (text, token)));
        let token = |text: &str| tokens.get(text).copied();

        let merges = MergeList::new(path, merges, token)?;

        let mut whole_words = AHashMap::new();
        if rule.whole_words {
            whole_words.reserve(tokens.len());
            let bytes = |text: &str| text.chars().map(byte_of).collect::<Option<Box<[u8]>>>();
            whole_words.extend(tokens.iter().filter_map(|(text, &token)| Some((bytes(text)?, token))));
        }
        let byte_tokens = Box::new(ALPHABET.map(|letter| token(letter.encode_utf8(&mut [0; 4]))));
        Ok(Self { splitter: Splitter::new(rule)?, byte_tokens, merges, whole_words })
    }

    pub(super) fn encode(&self, text: &str, tokens: &mut Vec<u32>) -> Result<()> {
        // Some vocabularies lack a few control characters. These are left out, as they were in training.
        let lacks = |byte: u8| self.byte_tokens[usize::from(byte)].is_none() && !byte.is_ascii_control();
        if let Some(at) = text.bytes().position(lacks) {
            return Err(no_token_for(text[text.floor_char_boundary(at)..].chars().next().unwrap_or_default()));
        }
        let mut merger = Merger::default();
        self.splitter.split(text, &mut |word| {
            if let Some(&token) = self.whole_words.get(word.as_bytes()) {
                return tokens.push(token);
            }
            let bytes = word.bytes().enumerate().filter_map(|(start, byte)| {
                Some(Symbol { start, end: start + 1, token: Some(self.byte_tokens[usize::from(byte)]?) })
            });
            let merged = merger.merge(bytes, |left, right| self.merges.join(left, right));
            tokens.extend(merged.filter_map(|symbol| symbol.token));
        });
        Ok(())
    }
}

/// The letter that spells each byte: itself if it is visible in Latin-1, else the next free one from U+0100.
pub(in crate::text) const ALPHABET: [char; 256] = {
    let mut letters = ['\0'; 256];
    let mut spare = 0x100;
    let mut byte = 0;
    while byte < 256 {
        if matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) {
            letters[byte] = byte as u8 as char;
        } else {
            letters[byte] = char::from_u32(spare).unwrap();
            spare += 1;
        }
        byte += 1;
    }
    letters
};

fn byte_of(letter: char) -> Option<u8> {
    static BYTES: [Option<u8>; 0x200] = {
        let mut bytes = [None; 0x200];
        let mut byte = 0;
        while byte < 256 {
            bytes[ALPHABET[byte] as usize] = Some(byte as u8);
            byte += 1;
        }
        bytes
    };
    *BYTES.get(letter as usize)?
}

/// Appends the bytes that a piece stands for. One that is not spelt in the alphabet stands for itself.
pub(super) fn decode_piece(piece: &str, bytes: &mut Vec<u8>) {
    if piece.chars().all(|letter| byte_of(letter).is_some()) {
        bytes.extend(piece.chars().filter_map(byte_of));
    } else {
        bytes.extend(piece.bytes());
    }
}
