//! Records a layer's delta rule.

use super::recorder::{Needs, Recorder};
use crate::gpu::kernels::{DeltaNet, Epilogue, Transform, convolved_width};
use crate::model::DeltaNetSpec;
use crate::plan::{BufferId, InputSlot, LayerLayout};

pub(super) fn declare_activations(needs: &mut Needs, spec: DeltaNetSpec) {
    needs.hidden(spec.projected_width());
    needs.floats(BufferId::Queries, convolved_width(spec));
    needs.floats(BufferId::Attended, spec.value_width());
    needs.input(InputSlot::Hidden, 1, spec.value_width());
}

impl Recorder<'_> {
    pub(super) fn record_delta_net(&mut self, index: usize, layer: &LayerLayout, spec: DeltaNetSpec) {
        let vectors = layer.vectors.delta_net.clone().expect("the delta rule has vectors");
        let out = self.float_rows(BufferId::Attended, spec.value_width());
        let delta_net = DeltaNet {
            spec,
            vectors: vectors.map(|vector| self.vector(&vector)),
            epsilon: layer.spec.norm.epsilon,
            projected: self.hidden(spec.projected_width()),
            convolved: self.float_rows(BufferId::Queries, convolved_width(spec)),
            states: self.buffers.get(BufferId::Cache(index)),
            out: out.rows.clone(),
        };
        self.multiply("delta qkv", &layer.qkv, None, InputSlot::Stream, Epilogue::Store(&delta_net.projected));
        for call in self.kernels.delta_net(&delta_net) {
            self.graph.push(call);
        }
        let input = self.input(InputSlot::Hidden, spec.value_width());
        self.graph.push(self.kernels.make_input(&out, &Transform::None, &input));
    }
}
