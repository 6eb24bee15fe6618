//! Takes the tensors of one layer's latent attention from a model's file.

use super::families::Role;
use super::matrix::RowPick;
use super::source::TensorSource;
use super::{LatentSpec, LatentWeights, Matrix};
use crate::Result;
use crate::format::block::Format;

/// The queries or their low rank, and then the latent with the rotated key. Each has so many `columns`.
pub(super) fn projections(
    source: &mut TensorSource,
    layer: usize,
    spec: LatentSpec,
    columns: usize,
    format: Option<Format>,
) -> Result<Vec<Matrix>> {
    let query_role = if spec.query_rank.is_some() { Role::QueryDown } else { Role::Query };
    let queries = source.take(query_role, layer, spec.latent_start(), columns)?;
    let latent = source.take(Role::LatentDown, layer, spec.kv_rank + spec.rope_size, columns)?;
    Ok(vec![queries.quantised(format), latent.quantised(format)])
}

pub(super) fn weights(
    source: &mut TensorSource,
    layer: usize,
    spec: LatentSpec,
    format: Option<Format>,
) -> Result<LatentWeights> {
    let mut query_up = None;
    if let Some(rank) = spec.query_rank {
        let matrix = source.take(Role::QueryUp, layer, spec.query_width(), rank)?.quantised(format);
        query_up = Some((source.take_norm(Role::QueryDownNorm, layer, rank)?, matrix));
    }
    let [key_up, value_up] = head_matrices(source, layer, spec)?
        .map(|heads| heads.into_iter().map(|matrix| matrix.quantised(format)).collect());
    Ok(LatentWeights {
        query_up,
        latent_norm: source.take_norm(Role::LatentNorm, layer, spec.kv_rank)?,
        key_up,
        value_up,
    })
}

/// Each head's matrix for its keys, and each one's for its values.
fn head_matrices(source: &mut TensorSource, layer: usize, spec: LatentSpec) -> Result<[Vec<Matrix>; 2]> {
    let LatentSpec { heads, kv_rank, nope_size, value_size, .. } = spec;
    if source.has(Role::LatentKeyUp, layer) {
        // Some converters write both forms.
        source.pass_over(Role::LatentUp, layer);
        return Ok([
            source.take_experts(Role::LatentKeyUp, layer, [heads, kv_rank, nope_size])?,
            source.take_experts(Role::LatentValueUp, layer, [heads, value_size, kv_rank])?,
        ]);
    }
    let pitch = nope_size + value_size;
    let all = source.take(Role::LatentUp, layer, heads * pitch, kv_rank)?;
    let of_values = |head| all.clone().pick(RowPick { first: head * pitch + nope_size, ..RowPick::ALL }, value_size);
    Ok([(0..heads).map(|head| all.transposed(head * pitch, nope_size)).collect(), (0..heads).map(of_values).collect()])
}
