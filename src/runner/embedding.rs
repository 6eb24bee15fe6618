//! Turns tokens into the first rows of the residual stream. The tables stay in their files.

use crate::model::{LayerEmbeddings, Matrix, Scalars, Weights};
use crate::{Result, cpu};

pub(super) struct Embedding {
    tokens: Matrix,
    scalars: Scalars,
    epsilon: f32,
    /// The table of a model that learned its positions.
    positions: Option<Matrix>,
    by_layer: Option<LayerEmbeddings>,
    /// Room for a row as its file has it, and for one position as floats.
    stored_row: Vec<u8>,
    position_row: Vec<f32>,
}

fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

impl Embedding {
    pub(super) fn new(weights: &Weights) -> Self {
        Self {
            tokens: weights.embedding.clone(),
            scalars: weights.config.scalars,
            epsilon: weights.config.output_norm.epsilon,
            positions: weights.positions.clone(),
            by_layer: weights.layer_embeddings.clone(),
            stored_row: Vec::new(),
            position_row: vec![0.0; weights.embedding.columns],
        }
    }

    pub(super) fn embed(&mut self, token: u32, position: usize, out: &mut [f32]) -> Result<()> {
        self.tokens.fetch_row(token as usize, &mut self.stored_row, out)?;
        if self.scalars.normalises_embedding {
            cpu::normalise_unweighted(out, self.epsilon);
        }
        scale(out, self.scalars.embedding_scale);
        if let Some(table) = &self.positions {
            table.fetch_row(position, &mut self.stored_row, &mut self.position_row)?;
            cpu::add_to_each(out, &self.position_row);
        }
        Ok(())
    }

    /// Writes a token's row of the table of the layers' embeddings, if there is one.
    pub(super) fn embed_by_layer(&mut self, token: u32, out: &mut [f32]) -> Result<()> {
        if let Some(LayerEmbeddings { table, table_scale, .. }) = &self.by_layer {
            table.fetch_row(token as usize, &mut self.stored_row, out)?;
            scale(out, *table_scale);
        }
        Ok(())
    }
}
