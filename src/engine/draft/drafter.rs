//! What a source of guesses does.

use super::tree::GuessTree;
use crate::Result;
use crate::engine::sequence::Sequence;
use crate::engine::step::Engine;

/// The tree that a drafter should aim for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Aim {
    /// How many of its likeliest guesses will be verified.
    pub guesses: usize,
    pub depth: usize,
    /// The fewest tokens that a further pass of the drafter must be expected to add to the reply.
    pub least_gain: f32,
}

/// It serves one reply.
pub(super) trait Drafter {
    /// Adds to a tree whose root is the last of the sequence's tokens, which the `engine` has yet to compute.
    fn propose(&mut self, engine: &mut Engine, sequence: &mut Sequence, aim: Aim, tree: &mut GuessTree) -> Result<()>;
}
