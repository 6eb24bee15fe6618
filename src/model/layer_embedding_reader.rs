//! Takes the tensors of the embeddings that each layer has of each token.

use std::f32::consts::FRAC_1_SQRT_2;

use super::families::Role;
use super::source::TensorSource;
use super::{Config, LayerEmbeddingWeights, LayerEmbeddings};
use crate::Result;
use crate::format::block::Format;

pub(super) fn of_model(
    source: &mut TensorSource,
    config: &Config,
    format: Option<Format>,
) -> Result<Option<LayerEmbeddings>> {
    let (size, all_layers) = (config.layer_embedding_size, config.layer_embeddings_width());
    if size == 0 {
        return Ok(None);
    }
    let norm = source.take_norm_weights(Role::LayerEmbeddingNorm, 0, size)?;
    // The table may have rows for more tokens than the vocabulary has.
    let table_rows = source.rows(Role::LayerEmbeddingTable, 0)?.max(config.vocab_size);
    Ok(Some(LayerEmbeddings {
        table: source.take(Role::LayerEmbeddingTable, 0, table_rows, all_layers)?,
        table_scale: (size as f32).sqrt() * FRAC_1_SQRT_2,
        projection: source.take(Role::LayerEmbeddingProjection, 0, all_layers, config.hidden_size)?.quantised(format),
        norm: norm.into_iter().map(|weight| weight * FRAC_1_SQRT_2).collect(),
        // The model divides the projection by √hidden_size, which a norm notices only through its epsilon.
        epsilon: config.output_norm.epsilon * config.hidden_size as f32,
    }))
}

pub(super) fn of_layer(
    source: &mut TensorSource,
    config: &Config,
    layer: usize,
    format: Option<Format>,
) -> Result<Option<LayerEmbeddingWeights>> {
    let (size, width) = (config.layer_embedding_size, config.hidden_size);
    if size == 0 {
        return Ok(None);
    }
    Ok(Some(LayerEmbeddingWeights {
        gate: source.take(Role::LayerEmbeddingGate, layer, size, width)?.quantised(format),
        output: source.take(Role::LayerEmbeddingOutput, layer, width, size)?.quantised(format),
        post_norm: source.take_norm(Role::PostLayerEmbeddingNorm, layer, width)?,
    }))
}
