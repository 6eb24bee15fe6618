//! The steps of a layer whose blocks keep their outputs apart, on the CPU back end.

use super::state::{Run, State};
use crate::cpu::{Write, add_to_each, normalise};
use crate::model::{Activation, Norm};
use crate::plan::LayerEmbeddingLayout;
use crate::runner::forward::PostNorm;

impl Run<'_, '_> {
    pub(super) fn run_post_norm(&mut self, PostNorm { weights, epsilon, branches, scale }: PostNorm) {
        let State { hidden_size: width, block_output, routed_output, .. } = &mut *self.state;
        let outputs = block_output.chunks_mut(*width).zip(routed_output.chunks_mut(*width));
        for (residual, (output, routed)) in self.pass.residual.chunks_mut(*width).zip(outputs) {
            if let Some(branches) = branches {
                normalise(output, Norm::Rms, &branches.values, epsilon);
                normalise(routed, Norm::Rms, &branches.values[*width..], epsilon);
                add_to_each(output, routed);
            }
            normalise(output, Norm::Rms, &weights.values, epsilon);
            for (sum, value) in residual.iter_mut().zip(output) {
                *sum = (*sum + *value) * scale;
            }
        }
    }

    pub(super) fn run_layer_embedding(&mut self, index: usize, embedding: &LayerEmbeddingLayout) {
        let State { hidden_size, passing_input, hidden, layer_projections, block_output, .. } = &mut *self.state;
        passing_input.set(self.pass.residual, *hidden_size, *hidden_size);
        let (size, tokens) =
            (self.weights.multiply(&embedding.gate, passing_input, hidden, Write::Store), self.pass.rows.len());
        let (hidden, pitch) = (&mut hidden[..tokens * size], self.pass.table_rows.len() / tokens);
        for (token, gates) in hidden.chunks_mut(size).enumerate() {
            let start = token * pitch + index * size;
            let own = &mut layer_projections[start..start + size];
            normalise(own, Norm::Rms, &embedding.norm.values, embedding.epsilon);
            for ((gate, projected), stored) in gates.iter_mut().zip(own).zip(&self.pass.table_rows[start..]) {
                *gate = Activation::GeluTanh.output(*gate, *projected + stored);
            }
        }
        passing_input.set(hidden, size, size);
        self.weights.multiply(&embedding.output, passing_input, block_output, Write::Store);
    }
}
