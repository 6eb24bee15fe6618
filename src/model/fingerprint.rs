//! Tells one model from another without reading it whole.

use super::{Down, LayerWeights, Matrix, Weights};
use crate::Result;

/// One matrix of each role in a layer, since a fine-tune may change any of them and leave the rest alone.
fn matrices(layer: &LayerWeights) -> Vec<&Matrix> {
    let mut matrices: Vec<_> = layer.projections.iter().chain(&layer.attention_output).collect();
    if let Some(dense) = &layer.dense {
        let (Down::ByOutput(down) | Down::ByNeuron(down)) = &dense.down;
        matrices.push(&dense.gate);
        matrices.extend(&dense.up);
        matrices.push(down);
    }
    if let Some(moe) = &layer.moe {
        matrices.push(&moe.router);
        matrices.extend(moe.experts[0].matrices());
    }
    matrices
}

impl Weights {
    /// A checksum of the norms, and of the first row of each matrix as the file stores it. Saved sessions hold this
    /// value, so it must never change.
    pub(crate) fn fingerprint(&self) -> Result<u32> {
        let (mut hasher, mut stored) = (crc32fast::Hasher::new(), Vec::new());
        for matrix in self.layers.iter().flat_map(matrices).chain([&self.embedding, &self.output]) {
            matrix.fetch_row(0, &mut stored, &mut vec![0.0; matrix.columns])?;
            hasher.update(&(matrix.rows as u64).to_le_bytes());
            hasher.update(&stored);
        }
        for layer in &self.layers {
            hasher.update(bytemuck::cast_slice(&layer.vectors.attention_norm));
            hasher.update(bytemuck::cast_slice(&layer.vectors.ffn_norm));
        }
        Ok(hasher.finalize())
    }
}
