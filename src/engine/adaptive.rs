//! `--adaptive-threshold`: a lower threshold for the classifiers around digits, punctuation and code.

use std::sync::Arc;

use crate::plan::MAX_CHUNK;
use crate::text::Tokenizer;

/// What the threshold falls by, in logits: 0.5 becomes 0.27.
pub(super) const EASING: f32 = 1.0;

/// A bit for each token of a pass, set where the threshold is lower.
#[derive(Clone, Copy, Default)]
pub(super) struct Eased(pub [u32; MAX_CHUNK / 32]);

impl Eased {
    /// A symbol eases itself and the token after it, so a prompt and decoding agree. `symbols` may be empty.
    pub(super) fn of(symbols: &[bool], before: Option<u32>, tokens: &[u32]) -> Self {
        let is_symbol = |token: u32| symbols.get(token as usize) == Some(&true);
        let (mut eased, mut follows) = (Self::default(), before.is_some_and(is_symbol));
        for (index, &token) in tokens.iter().enumerate() {
            eased.0[index / 32] |= u32::from(follows || is_symbol(token)) << (index % 32);
            follows = is_symbol(token);
        }
        eased
    }

    /// What to take off the threshold.
    pub(super) fn by(&self, token: usize) -> f32 {
        if self.0[token / 32] >> (token % 32) & 1 == 1 { EASING } else { 0.0 }
    }
}

/// For each token, whether it holds a digit, punctuation or an indent. Code is seldom more than a word from one.
pub(super) fn symbols(tokenizer: &Tokenizer, vocabulary: usize) -> Arc<[bool]> {
    (0..vocabulary as u32).map(|token| is_symbol(tokenizer.token_bytes(token))).collect()
}

fn is_symbol(bytes: &[u8]) -> bool {
    let is_mark = |byte: &u8| byte.is_ascii_digit() || byte.is_ascii_punctuation() || *byte == b'\t';
    bytes.iter().any(is_mark) || bytes.ends_with(b"  ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_punctuation_and_indents_are_symbols() {
        assert!(["7", " 1990", ",", "self.", "\n    ", "\t"].iter().all(|text| is_symbol(text.as_bytes())));
        assert!(!["", " ", " word", "é", "\n"].iter().any(|text| is_symbol(text.as_bytes())));
    }

    #[test]
    fn a_symbol_eases_itself_and_the_next_token_even_in_the_next_pass() {
        assert_eq!(Eased::of(&[false, true], Some(1), &[0, 0, 1, 0, 0, 9]).0[0], 0b001101);
    }
}
