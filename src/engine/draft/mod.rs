//! Guesses a reply's next tokens, so that one pass can verify several. No guess changes what is sampled.

mod acceptance;
mod drafter;
mod guesser;
mod lookup;
mod model;
mod sizing;
mod tree;

pub(super) use guesser::Guesser;
pub(super) use sizing::{Member, guess_for};
