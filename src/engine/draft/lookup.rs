//! Guesses that a text goes on as it did when its last tokens came before.

use super::drafter::{Aim, Drafter};
use super::tree::{GuessTree, ROOT, Source};
use crate::Result;
use crate::engine::sequence::Sequence;
use crate::engine::step::Engine;
use crate::kv::Token;

/// The fewest and the most tokens of a match that count.
const SHORTEST_MATCH: usize = 3;
const LONGEST_MATCH: usize = 32;
/// The length of a match that is taken to go on half of the time.
const EVEN_MATCH: f32 = 4.0;

pub(super) struct Lookup;

impl Drafter for Lookup {
    fn propose(&mut self, _: &mut Engine, sequence: &mut Sequence, aim: Aim, tree: &mut GuessTree) -> Result<()> {
        let Some((end, matched)) = longest_match(&sequence.tokens) else { return Ok(()) };
        let mut node = ROOT;
        // A match that reaches the end of the text is a period, and goes on repeating.
        for (token, length) in sequence.tokens[end..].iter().cycle().zip(matched..).take(aim.depth.min(aim.guesses)) {
            node = tree.add(node, token.id, Source::Lookup, length as f32 / (length as f32 + EVEN_MATCH));
        }
        Ok(())
    }
}

/// The end and the length of the longest earlier run of the text's last tokens. Of two as long, it is the later.
fn longest_match(text: &[Token]) -> Option<(usize, usize)> {
    let (mut best_end, mut best_length) = (None, SHORTEST_MATCH - 1);
    for end in (1..text.len()).rev() {
        let pairs = text[..end].iter().rev().zip(text.iter().rev()).take(LONGEST_MATCH);
        let length = pairs.take_while(|(earlier, last)| earlier.id == last.id).count();
        if length > best_length {
            (best_end, best_length) = (Some(end), length);
        }
        if length == LONGEST_MATCH {
            break;
        }
    }
    Some((best_end?, best_length))
}

#[test]
fn the_longest_match_wins_and_then_the_latest() {
    let found = |text: &str| longest_match(&text.chars().map(|it| Token::exact(it.into())).collect::<Vec<_>>());
    assert_eq!(found("xabc1 abc2 abc"), Some((9, 4)));
    assert_eq!(found("xabc1-abc2 xabc"), Some((4, 4)));
    assert_eq!(found("abc1abc2abc"), Some((7, 3)));
    assert_eq!([found("ab ab"), found("a"), found("")], [None; 3]);
}
