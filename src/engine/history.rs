//! A session's tokens, as its user sees them and as the cache compares them.

use super::sequence::Sequence;
use crate::kv::{Scope, Token};

/// The most tokens of a reply that there is room for before it starts. A longer one allocates as it goes.
const MOST_RESERVED: usize = 1 << 16;

#[derive(Debug)]
pub(super) struct History {
    scope: Scope,
    ids: Vec<u32>,
    tokens: Vec<Token>,
    /// How many of them the session has had computed. Only those are its own: the rest could be guesses at another's.
    owned: usize,
}

impl History {
    pub(super) fn new(scope: Scope) -> Self {
        Self { scope, ids: Vec::new(), tokens: Vec::new(), owned: 0 }
    }

    pub(super) fn scope(&self) -> Scope {
        self.scope
    }

    /// How many of its first tokens it has had computed.
    pub(super) fn owned(&self) -> usize {
        self.owned
    }

    pub(super) fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub(super) fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub(super) fn push(&mut self, token: Token) {
        self.ids.push(token.id);
        self.tokens.push(token);
    }

    pub(super) fn truncate(&mut self, length: usize) {
        self.ids.truncate(length);
        self.tokens.truncate(length);
        self.owned = self.owned.min(length);
    }

    pub(super) fn mark_computed(&mut self) {
        self.owned = self.tokens.len();
    }

    /// Takes `tokens` in place of those that it holds, and returns a sequence of them with `room` for more.
    pub(super) fn replace(&mut self, mut tokens: Vec<Token>, room: usize) -> Sequence {
        let room = room.min(MOST_RESERVED);
        let common = self.tokens.iter().zip(&tokens).take_while(|(held, new)| held == new).count();
        self.truncate(common);
        let more = tokens.len() - common + room;
        self.ids.reserve(more);
        self.tokens.reserve(more);
        for &token in &tokens[common..] {
            self.push(token);
        }
        tokens.reserve(room);
        Sequence::new(tokens, self.scope, self.owned)
    }
}
