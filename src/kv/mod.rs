//! The KV cache's bookkeeping: which pages hold which tokens, who uses them, and which must move.
//!
//! It touches no keys or values. The runner carries out the [`Transfer`]s that it lists.

mod cache;
mod pool;
mod states;
#[cfg(test)]
mod tests;
mod tree;
mod types;

pub(crate) use cache::{KvCache, OpenSequence};
pub(crate) use types::{Prefix, Scope, Token, Transfer};
