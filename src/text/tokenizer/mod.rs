//! Text to tokens and back, from a GGUF's metadata or from a folder's files.

mod byte_level;
mod finder;
mod gguf;
mod join_queue;
mod json;
mod json_added;
mod json_checks;
mod legacy;
mod length;
mod merge;
mod merge_list;
mod protobuf;
mod published;
mod sentencepiece;
mod split;
mod vocabulary;

use std::ops::Range;
use std::path::{Path, PathBuf};

#[cfg(test)]
pub(super) use self::byte_level::ALPHABET;
use self::finder::Finder;
use self::gguf::GgufEncoder;
#[cfg(test)]
pub(super) use self::gguf::token_type;
use self::json::JsonEncoder;
use self::vocabulary::Vocabulary;
use crate::{Error, Result};

/// How to read a text.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Encode {
    /// Starts with a BOS if the model wants one and the text does not already.
    pub add_bos: bool,
    /// Turns control tokens that are spelt out, such as `<|im_end|>`, into those tokens.
    pub parse_special: bool,
}

enum Encoder {
    Gguf(Box<GgufEncoder>),
    Json(Box<JsonEncoder>),
}

/// Says whether a token that is spelt out at a range of bytes becomes that token, or stays text.
type Accept<'a> = &'a dyn Fn(u32, Range<usize>) -> bool;

pub(crate) struct Tokenizer {
    encoder: Encoder,
    vocabulary: Vocabulary,
    control_tokens: Finder,
    user_defined_tokens: Finder,
    bos: Option<u32>,
    end_tokens: Vec<u32>,
    adds_leading_space: bool,
    roles: Vec<(&'static str, String)>,
    /// The model that it serves, and how many tokens that has.
    model: Option<(PathBuf, usize)>,
}

impl Tokenizer {
    pub(crate) fn encode(&self, text: &str, options: Encode) -> Result<Vec<u32>> {
        self.encode_with(text, options.add_bos, |token, _| options.parse_special || !self.vocabulary.is_control(token))
    }

    /// Parses the tokens that are spelt out, except those that cover one of the sorted byte offsets in `literal`.
    pub(super) fn encode_prompt(&self, prompt: &str, literal: &[usize]) -> Result<Vec<u32>> {
        self.encode_with(prompt, true, |_, range| {
            let next = literal.partition_point(|&offset| offset < range.start);
            !literal.get(next).is_some_and(|offset| range.contains(offset))
        })
    }

    fn encode_with(&self, text: &str, add_bos: bool, accept: impl Fn(u32, Range<usize>) -> bool) -> Result<Vec<u32>> {
        let mut tokens = match &self.encoder {
            Encoder::Gguf(encoder) => encoder.encode(text, &self.vocabulary, self.adds_leading_space, &accept)?,
            Encoder::Json(encoder) => encoder.encode(text, &accept)?,
        };
        if let Some(bos) = self.bos.filter(|bos| add_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        if let Some((path, count)) = &self.model
            && let Some(token) = tokens.iter().find(|&&token| token as usize >= *count)
        {
            let reason = format!(
                "its tokenizer reads a part of this text as token {token}, but its weights have only {count} tokens: \
                 use the tokenizer that it was trained with"
            );
            return Err(Error::invalid_model(path, reason));
        }
        Ok(tokens)
    }

    /// Makes it an error to read a token that the model lacks. Sound models may lack a few, such as padding.
    pub(crate) fn limit_to(&mut self, model: &Path, tokens: usize) {
        self.model = Some((model.into(), tokens));
    }

    /// The token that texts start with, if the model wants one.
    pub(crate) fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The EOS, and any other token that ends the model's turn.
    pub(crate) fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    pub(crate) fn ends_reply(&self, token: u32) -> bool {
        self.end_tokens.contains(&token)
    }

    /// What a reply shows for a token: nothing for a control token or an id past the vocabulary. It may be part of a
    /// character.
    pub(crate) fn token_bytes(&self, token: u32) -> &[u8] {
        self.vocabulary.bytes(token)
    }

    /// What a token shows, or how a control token is written out.
    pub(crate) fn spelling(&self, token: u32) -> &[u8] {
        self.vocabulary.spelling(token)
    }

    /// The first token that the `other` spells otherwise. Padding is the same as no token.
    pub(crate) fn first_difference(&self, other: &Self) -> Option<u32> {
        fn unpadded(tokenizer: &Tokenizer, token: u32) -> &[u8] {
            // Older converters marked their padding as ordinary tokens.
            let spelling = tokenizer.spelling(token);
            if spelling == format!("[PAD{token}]").as_bytes() { &[] } else { spelling }
        }
        let differs = |&token: &u32| {
            self.spelling(token) != other.spelling(token) && unpadded(self, token) != unpadded(other, token)
        };
        (0..self.len().max(other.len()) as u32).find(differs)
    }

    /// Whether a space is put before each text, as SentencePiece does. A reply then starts with one that is not meant.
    pub(crate) fn adds_leading_space(&self) -> bool {
        self.adds_leading_space
    }

    pub(super) fn len(&self) -> usize {
        self.vocabulary.len()
    }

    /// Each control token that `text` spells out, with the byte at which it starts.
    pub(super) fn find_controls(&self, text: &str) -> impl Iterator<Item = (u32, usize)> {
        self.control_tokens.find_all(text)
    }

    /// As [`find_controls`](Self::find_controls), for the tokens that are always matched whole and yet are shown.
    pub(super) fn find_user_defined(&self, text: &str) -> impl Iterator<Item = (u32, usize)> {
        self.user_defined_tokens.find_all(text)
    }

    /// How the tokens with a role (`bos`, `eos` and the like) are spelt.
    pub(super) fn roles(&self) -> &[(&'static str, String)] {
        &self.roles
    }
}

fn no_token_for(character: char) -> Error {
    Error::InvalidInput(format!("the model has no token for {character:?}: take it out of the text"))
}

#[cfg(test)]
mod tests;
