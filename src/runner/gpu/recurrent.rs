//! Records a layer's delta rule or Mamba-2.

use super::recorder::{Needs, Recorder};
use crate::gpu::kernels::{Epilogue, Recurrent, Transform, convolved_width};
use crate::model::Mixer;
use crate::plan::{BufferId, GEMV_TOKENS, InputSlot, LayerLayout, PITCH, Workspace, WorkspaceShape};

pub(super) fn declare_activations(needs: &mut Needs, mixer: Mixer) {
    needs.hidden(mixer.projected_width());
    needs.floats(BufferId::Queries, convolved_width(mixer));
    needs.floats(BufferId::Attended, mixer.output_width());
    needs.input(InputSlot::Hidden, 1, mixer.output_width());
}

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { weights, guessing, .. }: &WorkspaceShape) {
    for (index, layer) in weights.config.layers.iter().enumerate() {
        if guessing.is_on() && layer.mixer.is_recurrent() {
            let pitch = layer.mixer.projected_width().next_multiple_of(PITCH);
            workspace.need(BufferId::Guessed(index), 4 * GEMV_TOKENS * pitch);
        }
    }
}

impl Recorder<'_> {
    pub(super) fn record_recurrent(&mut self, index: usize, layer: &LayerLayout) {
        let (recurrent, width) = (self.recurrent_of(index, layer), layer.spec.mixer.output_width());
        let label = if matches!(layer.spec.mixer, Mixer::Mamba(_)) { "mamba input" } else { "delta qkv" };
        self.multiply(label, &layer.qkv, None, InputSlot::Stream, Epilogue::Store(&recurrent.projected));
        for call in self.kernels.recurrent(&recurrent) {
            self.graph.push(call);
        }
        let (out, input) = (self.float_rows(BufferId::Attended, width), self.input(InputSlot::Hidden, width));
        self.graph.push(self.kernels.make_input(&out, &Transform::None, &input));
    }

    /// Advances the states over the rows that a tentative pass has kept.
    pub(super) fn record_recurrent_again(&mut self, index: usize, layer: &LayerLayout) {
        let mut calls = self.kernels.recurrent(&self.recurrent_of(index, layer));
        // The last call only makes the outputs.
        calls.pop();
        for call in calls {
            self.graph.push(call);
        }
    }

    fn recurrent_of(&self, index: usize, layer: &LayerLayout) -> Recurrent {
        let (mixer, vectors) = (layer.spec.mixer, layer.vectors.recurrent.clone().expect("it has vectors"));
        let mut projected = self.hidden(mixer.projected_width());
        if self.plan.guessing.is_on() && (2..=GEMV_TOKENS).contains(&self.kernels.tokens.most()) {
            projected.rows = self.per_token(BufferId::Guessed(index), 4 * projected.pitch);
        }
        Recurrent {
            mixer,
            vectors: vectors.map(|vector| self.vector(&vector)),
            epsilon: layer.spec.norm.epsilon,
            projected,
            convolved: self.float_rows(BufferId::Queries, convolved_width(mixer)),
            states: self.buffers.get(BufferId::Cache(index)),
            out: self.float_rows(BufferId::Attended, mixer.output_width()).rows,
        }
    }
}
