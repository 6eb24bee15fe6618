//! Records the predictor or the sketch, which writes the mask of the neurons that a token runs.

use super::recorder::{Needs, Recorder};
use crate::gpu::kernels::{Epilogue, GpuRows, Sketching, Transform};
use crate::model::{DenseSpec, Predictor};
use crate::plan::{BufferId, Capture, Choice, InputSlot, LayerLayout, PredictorLayout, Workspace, WorkspaceShape};

pub(super) fn declare_activations(needs: &mut Needs, spec: DenseSpec, predictor: Option<&Predictor>, has_sketch: bool) {
    needs.workspace.need(BufferId::Mask, needs.chunk * spec.ffn_size / 8);
    if let Some(predictor) = predictor {
        needs.input(InputSlot::Hidden, 1, needs.hidden_size.max(predictor.reduce.rows));
        needs.gemv_input(InputSlot::Predictor, needs.hidden_size);
        needs.hidden(predictor.reduce.rows);
    }
    if has_sketch {
        needs.workspace.need(BufferId::Rotated, needs.chunk * needs.hidden_size);
        needs.hidden(spec.ffn_size);
    }
}

pub(super) fn declare(workspace: &mut Workspace, shape: &WorkspaceShape) {
    workspace.need(BufferId::Choices, size_of::<Choice>() * shape.layout.layers.len());
}

impl Recorder<'_> {
    pub(super) fn record_predictor(&mut self, layer: &LayerLayout, predictor: &PredictorLayout) {
        let (residual, reduced) = (self.residual(), self.hidden(predictor.expand[0].rows.columns));
        let slot = if self.kernels.tokens.is_many() { InputSlot::Hidden } else { InputSlot::Predictor };
        let (input, expand_input) =
            (self.input(slot, residual.columns), self.input(InputSlot::Hidden, reduced.columns));
        let mask = self.mask(layer.spec.ffn.dense_size(), 0);
        self.graph.push(self.kernels.make_input(&residual, &Transform::None, &input));
        self.multiply("predictor reduce", &predictor.reduce, None, slot, Epilogue::Store(&reduced));
        self.graph.push(self.kernels.make_input(&reduced, &Transform::Relu, &expand_input));
        self.multiply("predictor expand", &predictor.expand, None, InputSlot::Hidden, Epilogue::Threshold(&mask));
    }

    /// Says whether the mask applies. Many tokens skip nothing by a sketch, unless in a trial.
    pub(super) fn record_choice(&mut self, index: usize, layer: &LayerLayout) -> bool {
        let is_trial = self.capture == Some(Capture::Residual);
        if !is_trial && (layer.sketch.is_none() || self.kernels.tokens.is_many()) {
            return layer.sketch.is_none();
        }
        let mut scores = None;
        if let Some((sketch, spec)) = layer.sketch.as_ref().zip(layer.spec.ffn.dense()) {
            let hidden_size = self.config.hidden_size;
            let rotated = self.per_token(BufferId::Rotated, hidden_size);
            let work = Sketching { hidden_size, spec, rotated, scores: self.hidden(spec.ffn_size).rows };
            self.graph.push(self.kernels.sketch_input(&self.stream(), &self.vector(&sketch.input), &work));
            for shard in &sketch.records {
                let records = GpuRows { place: self.fetch(shard.place, false), layout: shard.rows };
                self.graph.push(self.kernels.sketch_scores(&records, shard.first_row, &work));
            }
            scores = Some(work.scores);
        }
        let (choices, mask) = (self.buffers.get(BufferId::Choices), self.mask(layer.spec.ffn.dense_size(), 0));
        self.graph.push(self.kernels.pick(scores.as_ref(), &choices, index, &mask));
        true
    }
}
