//! Records the steps of a layer whose blocks keep their outputs apart from the residual stream.

use super::recorder::{Needs, Recorder};
use crate::gpu::kernels::{self, Epilogue, FloatRows, LayerEmbedding, Transform};
use crate::model::{Config, LayerVectors};
use crate::plan::{BufferId, InputSlot, LayerEmbeddingLayout, LayerLayout, WeightMatrix};
use crate::runner::forward::PostNorm;

pub(super) fn declare_activations(needs: &mut Needs, config: &Config, vectors: &LayerVectors) {
    if vectors.post_norms.is_some() {
        needs.floats(BufferId::BlockOutput, config.hidden_size);
    }
    if vectors.moe.branch_norms.is_some() {
        needs.floats(BufferId::RoutedOutput, config.hidden_size);
        needs.input(InputSlot::Hidden, 1, config.hidden_size);
    }
    if config.layer_embedding_size > 0 {
        needs.floats(BufferId::LayerProjections, config.layer_embeddings_width());
        needs.hidden(config.layer_embedding_size);
        needs.input(InputSlot::Hidden, 1, config.layer_embedding_size);
    }
}

/// The buffer that the blocks of a `layer` add their outputs to.
pub(super) fn output_buffer(layer: &LayerLayout) -> BufferId {
    if layer.has_post_norms() { BufferId::BlockOutput } else { BufferId::Residual }
}

impl Recorder<'_> {
    pub(super) fn stream_rows(&self, buffer: BufferId) -> FloatRows {
        self.float_rows(buffer, self.config.hidden_size)
    }

    pub(super) fn record_post_norm(&mut self, PostNorm { weights, epsilon, branches, scale }: PostNorm) {
        let norm = kernels::PostNorm {
            block_output: self.stream_rows(BufferId::BlockOutput).rows,
            weights: self.vector(weights),
            epsilon,
            branches: branches.map(|weights| [self.stream_rows(BufferId::RoutedOutput).rows, self.vector(weights)]),
            scale,
        };
        self.graph.push(self.kernels.add_normalised(&self.residual(), &norm));
    }

    fn layer_projections(&self) -> FloatRows {
        self.float_rows(BufferId::LayerProjections, self.config.layer_embeddings_width())
    }

    pub(super) fn record_layer_projection(&mut self, projection: &WeightMatrix) {
        self.graph.push(self.kernels.make_input(&self.residual(), &Transform::None, &self.stream()));
        self.multiply(
            "layer projection",
            projection,
            None,
            InputSlot::Stream,
            Epilogue::Store(&self.layer_projections()),
        );
    }

    pub(super) fn record_layer_embedding(&mut self, index: usize, layout: &LayerEmbeddingLayout) {
        let (gates, output) = (self.hidden(self.config.layer_embedding_size), self.stream_rows(BufferId::BlockOutput));
        let embedding = LayerEmbedding {
            layer: index,
            projections: self.layer_projections(),
            table_rows: self.per_token(BufferId::TableRows, 4 * self.config.table_pitch()),
            norm: self.vector(&layout.norm),
            epsilon: layout.epsilon,
        };
        self.graph.push(self.kernels.make_input(&self.residual(), &Transform::None, &self.stream()));
        self.multiply("embedding gate", &layout.gate, None, InputSlot::Stream, Epilogue::Store(&gates));
        self.graph.push(self.kernels.layer_embedding(&gates, &embedding));
        self.graph.push(self.kernels.make_input(
            &gates,
            &Transform::None,
            &self.input(InputSlot::Hidden, gates.columns),
        ));
        self.multiply("embedding output", &layout.output, None, InputSlot::Hidden, Epilogue::Store(&output));
    }
}
