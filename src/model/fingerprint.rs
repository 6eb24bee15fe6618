//! Tells one model from another without reading it whole.

use super::{LayerWeights, Matrix, Weights};
use crate::Result;

/// A fine-tune may leave attention alone, or the feed-forward blocks.
fn changed_by_training(layer: &LayerWeights) -> impl Iterator<Item = &Matrix> {
    let gates = layer.dense.iter().map(|dense| &dense.gate).chain(layer.moe.iter().map(|moe| &moe.experts[0].gate));
    [&layer.query, &layer.value, &layer.attention_output].into_iter().chain(gates)
}

impl Weights {
    /// A checksum of the first row of some matrices of each layer, and of the head, as the file
    /// stores them. Saved sessions hold this value, so it must never change.
    pub(crate) fn fingerprint(&self) -> Result<u32> {
        let (mut hasher, mut stored) = (crc32fast::Hasher::new(), Vec::new());
        for matrix in self.layers.iter().flat_map(changed_by_training).chain([&self.output]) {
            matrix.fetch_row(0, &mut stored, &mut vec![0.0; matrix.columns])?;
            hasher.update(&(matrix.rows as u64).to_le_bytes());
            hasher.update(&stored);
        }
        Ok(hasher.finalize())
    }
}
