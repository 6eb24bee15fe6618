//! A BPE vocabulary's list of merges, which says which neighbours are joined first.

use std::path::Path;

use ahash::AHashMap;

use super::merge::{Join, Symbol};
use crate::{Error, Result};

pub(super) struct MergeList(AHashMap<(u32, u32), Join>);

impl MergeList {
    /// Each of `merges` is two pieces and a space between. `token` looks a piece up, and `path` is for errors.
    pub(super) fn new(path: &Path, merges: &[String], token: impl Fn(&str) -> Option<u32>) -> Result<Self> {
        let mut joins = AHashMap::with_capacity(merges.len());
        let mut joined = String::new();
        for (merge, rank) in merges.iter().zip(0..) {
            let Some((left, right)) = merge.split_once(' ') else {
                let reason = format!("its tokenizer's merge {rank} is not two pieces: convert the model again");
                return Err(Error::invalid_model(path, reason));
            };
            joined.clear();
            joined.extend([left, right]);
            if let (Some(left), Some(right), Some(token)) = (token(left), token(right), token(&joined)) {
                joins.entry((left, right)).or_insert(Join { rank, token });
            }
        }
        Ok(Self(joins))
    }

    pub(super) fn join(&self, left: Symbol, right: Symbol) -> Option<Join> {
        self.0.get(&(left.token?, right.token?)).copied()
    }
}
