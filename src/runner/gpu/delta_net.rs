//! Records a layer's delta rule.

use super::recorder::{Needs, Recorder};
use crate::gpu::kernels::{DeltaNet, Epilogue, Transform, convolved_width};
use crate::model::{DeltaNetSpec, Mixer};
use crate::plan::{BufferId, GEMV_TOKENS, InputSlot, LayerLayout, PITCH, Workspace, WorkspaceShape};

pub(super) fn declare_activations(needs: &mut Needs, spec: DeltaNetSpec) {
    needs.hidden(spec.projected_width());
    needs.floats(BufferId::Queries, convolved_width(spec));
    needs.floats(BufferId::Attended, spec.value_width());
    needs.input(InputSlot::Hidden, 1, spec.value_width());
}

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { weights, guessing, .. }: &WorkspaceShape) {
    for (index, layer) in weights.config.layers.iter().enumerate().filter(|_| guessing.is_on()) {
        if let Mixer::DeltaNet(spec) = layer.mixer {
            workspace.need(BufferId::Guessed(index), 4 * GEMV_TOKENS * spec.projected_width().next_multiple_of(PITCH));
        }
    }
}

impl Recorder<'_> {
    pub(super) fn record_delta_net(&mut self, index: usize, layer: &LayerLayout, spec: DeltaNetSpec) {
        let delta_net = self.delta_net_of(index, layer, spec);
        self.multiply("delta qkv", &layer.qkv, None, InputSlot::Stream, Epilogue::Store(&delta_net.projected));
        for call in self.kernels.delta_net(&delta_net) {
            self.graph.push(call);
        }
        let (out, input) = (
            self.float_rows(BufferId::Attended, spec.value_width()),
            self.input(InputSlot::Hidden, spec.value_width()),
        );
        self.graph.push(self.kernels.make_input(&out, &Transform::None, &input));
    }

    /// Advances the states over the rows that a tentative pass has kept.
    pub(super) fn record_delta_rule_again(&mut self, index: usize, layer: &LayerLayout, spec: DeltaNetSpec) {
        let mut calls = self.kernels.delta_net(&self.delta_net_of(index, layer, spec));
        // The last call only makes the outputs.
        calls.pop();
        for call in calls {
            self.graph.push(call);
        }
    }

    fn delta_net_of(&self, index: usize, layer: &LayerLayout, spec: DeltaNetSpec) -> DeltaNet {
        let vectors = layer.vectors.delta_net.clone().expect("the delta rule has vectors");
        let mut projected = self.hidden(spec.projected_width());
        if self.plan.guessing.is_on() && (2..=GEMV_TOKENS).contains(&self.kernels.tokens.most()) {
            projected.rows = self.per_token(BufferId::Guessed(index), 4 * projected.pitch);
        }
        DeltaNet {
            spec,
            vectors: vectors.map(|vector| self.vector(&vector)),
            epsilon: layer.spec.norm.epsilon,
            projected,
            convolved: self.float_rows(BufferId::Queries, convolved_width(spec)),
            states: self.buffers.get(BufferId::Cache(index)),
            out: self.float_rows(BufferId::Attended, spec.value_width()).rows,
        }
    }
}
