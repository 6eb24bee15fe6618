//! The steps of a layer whose blocks keep their outputs apart from the residual stream.

use super::epilogue::with_activation;
use super::{FULL_WORKGROUP, FloatRows, Kernels};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::Activation;

/// An RMS norm between a block's output and the residual stream.
pub(crate) struct PostNorm {
    pub block_output: Binding,
    pub weights: Binding,
    pub epsilon: f32,
    /// A second output, and the weights of the norms that both pass through before they are added.
    pub branches: Option<[Binding; 2]>,
    /// What the whole stream is then multiplied by.
    pub scale: f32,
}

/// What one layer's embedding of each token is made from.
pub(crate) struct LayerEmbedding {
    pub layer: usize,
    /// These two have a part for each layer.
    pub projections: FloatRows,
    pub table_rows: Binding,
    /// The weights of the RMS norm over the layer's part of the projection, and its epsilon.
    pub norm: Binding,
    pub epsilon: f32,
}

impl Kernels<'_> {
    /// Adds the norm of a block's output to the residual stream, and leaves that output zero.
    pub(crate) fn add_normalised(&self, residual: &FloatRows, norm: &PostNorm) -> Call {
        let mut call = self.call("add_normalised", FULL_WORKGROUP).bind("residual", &residual.rows);
        if let Some([output, weights]) = &norm.branches {
            call = call.flag("BRANCHES", true).bind("routed_output", output).bind("branch_weights", weights);
        }
        call.number("STEPS", residual.columns.div_ceil(4 * FULL_WORKGROUP))
            .bind("block_output", &norm.block_output)
            .bind("norm_weights", &norm.weights)
            .param("chunks", residual.columns / 4)
            .float_param("epsilon", norm.epsilon)
            .float_param("scale", norm.scale)
            .grid(1, Height::PerTokens(1))
            .labelled("post norm")
    }

    /// Activates the `gates` in place, and multiplies them by the layer's embedding.
    pub(crate) fn layer_embedding(&self, gates: &FloatRows, embedding: &LayerEmbedding) -> Call {
        let chunks = gates.columns / 4;
        with_activation(self.call("layer_embedding", chunks.next_power_of_two().max(64)), Activation::GeluTanh)
            .number("CHUNKS", chunks)
            .bind("gates", &gates.rows)
            .param("gate_pitch", gates.pitch)
            .bind("projections", &embedding.projections.rows)
            .bind("table_rows", &embedding.table_rows)
            .param("row_chunks", embedding.projections.pitch / 4)
            .param("first_chunk", embedding.layer * chunks)
            .bind("norm_weights", &embedding.norm)
            .float_param("epsilon", embedding.epsilon)
            .grid(1, Height::PerTokens(1))
            .labelled("layer embedding")
    }
}
