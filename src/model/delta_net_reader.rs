//! Takes the tensors of one layer's delta rule from a model's file, however they are fused there.

use super::checks::unsupported;
use super::families::Role;
use super::source::TensorSource;
use super::{DeltaNetSpec, Matrix, RecurrentVectors};
use crate::Result;
use crate::format::block::Format;

/// The roles in which a file may hold some matrices: the first of several tensors, one stacked, and one grouped.
type Forms = [Role; 3];
const QKVZ_FORMS: Forms = [Role::DeltaQkv, Role::DeltaStackedQkvz, Role::DeltaGroupedQkvz];
const BETA_ALPHA_FORMS: Forms = [Role::DeltaBeta, Role::DeltaStackedBetaAlpha, Role::DeltaGroupedBetaAlpha];

/// Q, K, V, z, beta and alpha, each of so many `columns`. The last two are small, and are not quantised to `format`.
pub(super) fn projections(
    source: &mut TensorSource,
    layer: usize,
    spec: DeltaNetSpec,
    columns: usize,
    format: Option<Format>,
) -> Result<[Matrix; 6]> {
    let (keys, values, heads) = (spec.key_width(), spec.value_width(), spec.value_heads);
    let qkvz = match fused(source, layer, spec, QKVZ_FORMS) {
        Some((role, groups)) => source.take_stacked(role, layer, [keys, keys, values, values], groups, columns)?,
        None => {
            let [query, key, value] = source.take_stacked(Role::DeltaQkv, layer, [keys, keys, values], 1, columns)?;
            [query, key, value, source.take(Role::DeltaGate, layer, values, columns)?]
        }
    };
    let [beta, alpha] = match fused(source, layer, spec, BETA_ALPHA_FORMS) {
        Some((role, groups)) => source.take_stacked(role, layer, [heads; 2], groups, columns)?,
        None => [
            source.take(Role::DeltaBeta, layer, heads, columns)?,
            source.take(Role::DeltaAlpha, layer, heads, columns)?,
        ],
    };
    // Each format starts a shard of its own, and products write in pairs.
    if beta.format != alpha.format && !heads.is_multiple_of(2) {
        return Err(unsupported(source.path, "an odd number of value heads whose beta and alpha differ in type"));
    }
    let [query, key, value, gate] = qkvz.map(|matrix| matrix.quantised(format));
    Ok([query, key, value, gate, beta, alpha])
}

/// The role in which the file fuses some matrices, if it does or must, and the number of groups in that tensor.
fn fused(source: &TensorSource, layer: usize, spec: DeltaNetSpec, forms: Forms) -> Option<(Role, usize)> {
    let [separate, stacked, grouped] = forms;
    let is_used = |role| source.family.has(role) && (source.has(role, layer) || !source.family.has(separate));
    [(stacked, 1), (grouped, spec.key_heads)].into_iter().find(|&(role, _)| is_used(role))
}

/// Each head's rate of decay, which is negative.
pub(super) fn decay_rates(source: &mut TensorSource, layer: usize, heads: usize) -> Result<Vec<f32>> {
    if !source.family.has(Role::DecayLogRate) {
        return source.take_flat(Role::DecayRate, layer, heads);
    }
    Ok(source.take_flat(Role::DecayLogRate, layer, heads)?.into_iter().map(|logarithm| -logarithm.exp()).collect())
}

pub(super) fn vectors(source: &mut TensorSource, layer: usize, spec: DeltaNetSpec) -> Result<RecurrentVectors> {
    let rates = decay_rates(source, layer, spec.value_heads)?;
    let biases = source.take_vector(Role::StepBias, layer, spec.value_heads)?;
    Ok(RecurrentVectors {
        convolution: source.take_taps(Role::Convolution, layer, spec.qkv_width(), spec.taps)?.into(),
        decay: rates.into_iter().zip(biases).flat_map(<[f32; 2]>::from).collect(),
        // Unlike the family's other norms, this one is never stored less 1.
        norm: source.take_vector(Role::RecurrentNorm, layer, spec.head_size)?.into(),
    })
}
