//! Takes the tensors that make one layer's queries, keys and values from a model's file.

use std::sync::Arc;

use super::families::Role;
use super::matrix::{RowPick, SplitHead};
use super::source::TensorSource;
use super::{AttentionSpec, Config, HeadNorm, KvSource, Matrix};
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
    pub(super) fn projections(&self, source: &mut TensorSource) -> Result<Vec<Matrix>> {
        let fused = fused_role(source, |role| source.has(role, self.layer));
        let (heights, picks) = (self.heights(), self.picks(source, fused));
        let tensors = self.take_qkv(source, fused)?;
        let mut matrices: Vec<_> =
            (0..tensors.len()).map(|it| tensors[it].clone().pick(picks[it], heights[it])).collect();
        if self.has_gate_among_queries(source) {
            let gate = RowPick { first: self.spec.head_size, split_head: None, ..picks[0] };
            matrices.push(tensors[0].clone().pick(gate, heights[0]));
        } else if self.spec.has_gate {
            matrices.push(source.take(Role::AttentionGate, self.layer, heights[0], self.config.hidden_size)?);
        }
        Ok(matrices.into_iter().map(|matrix| matrix.quantised(self.format)).collect())
    }

    /// The tensors that hold Q, and any K and V of the layer's own.
    fn take_qkv(&self, source: &mut TensorSource, fused: Option<Role>) -> Result<Vec<Matrix>> {
        let (layer, width, [query, key, value]) = (self.layer, self.config.hidden_size, self.stored_heights(source));
        if self.shares_cache() {
            // Early checkpoints have these tensors in every layer.
            for role in [Role::Key, Role::Value, Role::KeyNorm] {
                source.pass_over(role, layer);
            }
            return Ok(vec![source.take(Role::Query, layer, query, width)?]);
        }
        if let Some(role) = fused {
            return Ok(vec![source.take(role, layer, query + key + value, width)?; 3]);
        }
        let (queries, keys) =
            (source.take(Role::Query, layer, query, width)?, source.take(Role::Key, layer, key, width)?);
        let values =
            if self.has_value_matrix(source) { source.take(Role::Value, layer, value, width)? } else { keys.clone() };
        Ok(vec![queries, keys, values])
    }

    /// Whether the layer must have a V matrix. Gemma 4's full-attention layers may use the K matrix for both.
    fn has_value_matrix(&self, source: &TensorSource) -> bool {
        self.spec.window.is_some() || source.expects(Role::Value, self.layer)
    }

    fn shares_cache(&self) -> bool {
        matches!(self.spec.kv_source, KvSource::Layer(_))
    }

    fn has_gate_among_queries(&self, source: &TensorSource) -> bool {
        self.spec.has_gate && !source.family.has(Role::AttentionGate)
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
        let values_are_keys = !self.has_value_matrix(source) && !source.has_bias(Role::Value, self.layer);
        let mut read = |role, length| source.take_bias(role, self.layer, length)?.read_vector();
        let whole = fused.map(|role| read(role, self.spec.qkv_width())).transpose()?;
        let (mut biases, mut previous) = (Vec::new(), Vec::new());
        let parts = if self.shares_cache() { 1 } else { SEPARATE_QKV.len() };
        for (part, role) in SEPARATE_QKV.into_iter().enumerate().take(parts) {
            let stored = match &whole {
                Some(whole) => whole.clone(),
                None if role == Role::Value && values_are_keys => previous,
                None if has_any(&FUSED_QKV) || has_any(&[role]) => read(role, heights[part])?,
                None => vec![0.0; heights[part]],
            };
            biases.extend((0..heights[part]).map(|row| stored[picks[part].stored_row(row)]));
            previous = stored;
        }
        Ok(Some(biases.into()))
    }

    pub(super) fn head_norms(&self, source: &mut TensorSource) -> Result<Option<Arc<[f32]>>> {
        let (spec, paired) = (self.spec, self.paired(source));
        let [of_queries, of_keys] = match spec.head_norm {
            HeadNorm::Unweighted => return Ok(Some(vec![1.0; 2 * spec.head_size].into())),
            _ if !source.expects(Role::QueryNorm, self.layer) => return Ok(None),
            HeadNorm::QueriesAndKeys | HeadNorm::WithValues => [spec.head_size; 2],
            HeadNorm::AcrossHeads => [spec.query_width(), spec.kv_width()],
        };
        let mut stored = source.take_norm_weights(Role::QueryNorm, self.layer, of_queries)?;
        if self.shares_cache() {
            stored.resize(of_queries + of_keys, 1.0);
        } else {
            stored.extend(source.take_norm_weights(Role::KeyNorm, self.layer, of_keys)?);
        }
        Ok(Some((0..stored.len()).map(|index| stored[paired.stored_row(index)]).collect()))
    }

    /// How RoPE's pairs are brought side by side.
    fn paired(&self, source: &TensorSource) -> RowPick {
        let head = SplitHead { size: self.spec.head_size, rotated: self.config.rope_of(self.spec).0.rotated };
        RowPick { split_head: source.family.pairs_halves.then_some(head), ..RowPick::ALL }
    }

    /// The rows of Q, K and V.
    fn heights(&self) -> [usize; 3] {
        [self.spec.query_width(), self.spec.kv_width(), self.spec.kv_width()]
    }

    /// As `heights`, with any gate that the file keeps among the rows of Q. Each query head is then followed by its gate.
    fn stored_heights(&self, source: &TensorSource) -> [usize; 3] {
        let [query, key, value] = self.heights();
        [if self.has_gate_among_queries(source) { 2 * query } else { query }, key, value]
    }

    /// Which rows make up Q, K and V: of the one tensor in the `fused` role, or else of a tensor each.
    fn picks(&self, source: &TensorSource, fused: Option<Role>) -> [RowPick; 3] {
        let mut picks = [self.paired(source), self.paired(source), RowPick::ALL];
        if let Some(role) = fused {
            let groups = if role == Role::GroupedQkv { self.spec.kv_heads } else { 1 };
            let (heights, mut first) = (self.stored_heights(source), 0);
            for (pick, height) in picks.iter_mut().zip(heights) {
                *pick = RowPick { first, run: height / groups, pitch: heights.iter().sum::<usize>() / groups, ..*pick };
                first += pick.run;
            }
        }
        if self.has_gate_among_queries(source) {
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
