//! Takes the tensors of one layer's Mamba-2 from a model's file.

use super::delta_net_reader::decay_rates;
use super::families::Role;
use super::source::TensorSource;
use super::{MambaSpec, Matrix, RecurrentVectors};
use crate::Result;
use crate::format::block::Format;

/// The channels of the convolution, z and dt, each of so many `columns`.
pub(super) fn projections(
    source: &mut TensorSource,
    layer: usize,
    spec: MambaSpec,
    columns: usize,
    format: Option<Format>,
) -> Result<Vec<Matrix>> {
    let heights = [spec.inner_width(), spec.channels(), spec.heads];
    let [gate, channels, time_steps] = source.take_stacked(Role::MambaInput, layer, heights, 1, columns)?;
    Ok([channels, gate, time_steps].map(|matrix| matrix.quantised(format)).into())
}

pub(super) fn vectors(source: &mut TensorSource, layer: usize, spec: MambaSpec) -> Result<RecurrentVectors> {
    let mut convolution = source.take_taps(Role::Convolution, layer, spec.channels(), spec.taps)?;
    if source.has_bias(Role::Convolution, layer) {
        convolution.extend(source.take_bias(Role::Convolution, layer, spec.channels())?.read_vector()?);
    }
    convolution.resize((spec.taps + 1) * spec.channels(), 0.0);
    let rates = decay_rates(source, layer, spec.heads)?;
    let biases = source.take_vector(Role::StepBias, layer, spec.heads)?;
    let skips = source.take_flat(Role::MambaSkip, layer, spec.heads)?;
    Ok(RecurrentVectors {
        convolution: convolution.into(),
        decay: (0..spec.heads).flat_map(|head| [rates[head], biases[head], skips[head], 0.0]).collect(),
        norm: source.take_flat(Role::RecurrentNorm, layer, spec.inner_width())?.into(),
    })
}
