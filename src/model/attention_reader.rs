//! Takes the tensors that make one layer's queries, keys and values from a model's file.

use std::sync::Arc;

use super::families::Role;
use super::matrix::{RowPick, SplitHead};
use super::source::TensorSource;
use super::{AttentionSpec, Config, Matrix};
use crate::Result;
use crate::format::block::Format;

const SEPARATE_QKV: [Role; 3] = [Role::Query, Role::Key, Role::Value];
const FUSED_QKV: [Role; 2] = [Role::StackedQkv, Role::GroupedQkv];

pub(super) struct AttentionReader<'a> {
    pub config: &'a Config,
    pub spec: AttentionSpec,
    pub layer: usize,
    /// What matrices are quantised to on load.
    pub format: Option<Format>,
}

impl AttentionReader<'_> {
    /// Q, K and V, and any gate. A file may fuse them in some layers and not in others.
    pub(super) fn projections(&self, source: &mut TensorSource) -> Result<([Matrix; 3], Option<Matrix>)> {
        let fused = fused_role(source, |role| source.has(role, self.layer));
        let (heights, picks, [query, key, value]) = (self.heights(), self.picks(source, fused), self.stored_heights());
        let mut take = |role, rows| source.take(role, self.layer, rows, self.config.hidden_size);
        let tensors = match fused {
            Some(role) => take(role, self.spec.projected_width()).map(|all| [all.clone(), all.clone(), all])?,
            None => [take(Role::Query, query)?, take(Role::Key, key)?, take(Role::Value, value)?],
        };
        let part = |part: usize, pick| tensors[part].clone().quantised(self.format).pick(pick, heights[part]);
        let gate = RowPick { first: self.spec.head_size, split_head: None, ..picks[0] };
        Ok(([0, 1, 2].map(|index| part(index, picks[index])), self.spec.has_gate.then(|| part(0, gate))))
    }

    /// The biases of Q, K and V, end to end, if any of their roles is `biased`. They may be fused whether the weights are
    /// or not.
    pub(super) fn qkv_bias(&self, source: &mut TensorSource, biased: &[Role]) -> Result<Option<Arc<[f32]>>> {
        let has_any = |roles: &[Role]| roles.iter().any(|role| biased.contains(role));
        if !has_any(&FUSED_QKV) && !has_any(&SEPARATE_QKV) {
            return Ok(None);
        }
        let fused = fused_role(source, |role| source.has_bias(role, self.layer));
        let (heights, picks) = (self.heights(), self.picks(source, fused));
        let mut read = |role, length| source.take_bias(role, self.layer, length)?.read_vector();
        let whole = fused.map(|role| read(role, self.spec.qkv_width())).transpose()?;
        let mut biases = Vec::new();
        for (part, role) in SEPARATE_QKV.into_iter().enumerate() {
            let stored = match &whole {
                Some(whole) => whole.clone(),
                None if has_any(&FUSED_QKV) || has_any(&[role]) => read(role, heights[part])?,
                None => vec![0.0; heights[part]],
            };
            biases.extend((0..heights[part]).map(|row| stored[picks[part].stored_row(row)]));
        }
        Ok(Some(biases.into()))
    }

    pub(super) fn head_norms(&self, source: &mut TensorSource) -> Result<Option<Arc<[f32]>>> {
        if !source.family.has(Role::QueryNorm) {
            return Ok(None);
        }
        let (size, paired) = (self.spec.head_size, self.paired(source));
        let mut take = |role| source.take_norm_weights(role, self.layer, size);
        let stored = [take(Role::QueryNorm)?, take(Role::KeyNorm)?].concat();
        Ok(Some((0..2 * size).map(|index| stored[paired.stored_row(index)]).collect()))
    }

    /// How RoPE's pairs are brought side by side.
    fn paired(&self, source: &TensorSource) -> RowPick {
        let head = SplitHead { size: self.spec.head_size, rotated: self.config.rope.rotated };
        RowPick { split_head: source.family.pairs_halves.then_some(head), ..RowPick::ALL }
    }

    /// The rows of Q, K and V.
    fn heights(&self) -> [usize; 3] {
        [self.spec.query_width(), self.spec.kv_width(), self.spec.kv_width()]
    }

    /// As `heights`, with the gate's rows among those of Q. In a file, each query head is followed by its gate.
    fn stored_heights(&self) -> [usize; 3] {
        let [query, key, value] = self.heights();
        [if self.spec.has_gate { 2 * query } else { query }, key, value]
    }

    /// Which rows make up Q, K and V: of the one tensor in the `fused` role, or else of a tensor each.
    fn picks(&self, source: &TensorSource, fused: Option<Role>) -> [RowPick; 3] {
        let mut picks = [self.paired(source), self.paired(source), RowPick::ALL];
        if let Some(role) = fused {
            let groups = if role == Role::GroupedQkv { self.spec.kv_heads } else { 1 };
            let mut first = 0;
            for (pick, height) in picks.iter_mut().zip(self.stored_heights()) {
                *pick = RowPick { first, run: height / groups, pitch: self.spec.projected_width() / groups, ..*pick };
                first += pick.run;
            }
        }
        if self.spec.has_gate {
            picks[0] = RowPick { run: self.spec.head_size, pitch: 2 * self.spec.head_size, ..picks[0] };
        }
        picks
    }
}

/// The role of the one tensor for Q, K and V, if it `is_present` or the family knows no other form.
fn fused_role(source: &TensorSource, is_present: impl Fn(Role) -> bool) -> Option<Role> {
    let is_only_form = !source.family.has(Role::Query);
    FUSED_QKV.into_iter().find(|&role| source.family.has(role) && (is_only_form || is_present(role)))
}
