//! What the cache's users give it, and get from it.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

/// A token as the cache compares it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token {
    pub id: u32,
    /// Whether a sketch skips neurons for it, which gives other keys and values than an exact run.
    pub is_sketched: bool,
}

impl Token {
    pub(crate) fn exact(id: u32) -> Self {
        Self { id, is_sketched: false }
    }
}

/// Sequences share pages only within a scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    #[default]
    Common,
    Salted(u64),
    Private(u64),
}

impl Scope {
    /// The hash is keyed at random, so that no client can search for a salt that collides with another's.
    pub(crate) fn salted(salt: &str) -> Self {
        static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self::Salted(KEYS.hash_one(salt))
    }

    /// The scope of those of its texts that are long enough to take other rotations.
    pub(crate) fn of_long_texts(self) -> Self {
        match self {
            Self::Common => Self::Salted(0),
            Self::Salted(hash) => Self::Salted(!hash),
            Self::Private(number) => Self::Private(!number),
        }
    }

    /// A scope that equals no other.
    pub(crate) fn private() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self::Private(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// The tokens that a sequence would like to find in the cache.
#[derive(Clone, Copy)]
pub(crate) struct Prefix<'a> {
    pub scope: Scope,
    pub tokens: &'a [Token],
    /// How many of the first tokens the caller is known to have had before. Past them, a match counts only up to the
    /// end of a page or of an earlier text, so that its length cannot reveal another's text a token at a time.
    pub trusted: usize,
    /// The most tokens to reuse.
    pub most: usize,
}

/// A move of one page's keys and values, or of one recurrent state, in every layer of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transfer {
    Copy { pool: usize, from: u32, to: u32 },
    SwapOut { pool: usize, page: u32, slot: u32 },
    SwapIn { pool: usize, slot: u32, page: u32 },
}
