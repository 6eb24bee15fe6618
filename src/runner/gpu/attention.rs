//! Records a layer's attention.

use super::post_norms::output_buffer;
use super::recorder::{Needs, Recorder};
use crate::gpu::kernels::{Attention, Epilogue, Rotations};
use crate::model::AttentionSpec;
use crate::plan::{BufferId, GEMV_TOKENS, InputSlot, LayerLayout, MAX_SPLITS, STATE_POOL, Workspace, WorkspaceShape};

pub(super) fn declare_activations(needs: &mut Needs, spec: AttentionSpec, has_head_norms: bool) {
    needs.floats(BufferId::Queries, spec.query_width());
    // New keys and values wait here as f16 for a quantised cache.
    needs.floats(BufferId::Attended, spec.query_width());
    // A decoded token leaves a result for each split of its context. More tokens than these have fewer splits.
    let splits = MAX_SPLITS * needs.segments.min(GEMV_TOKENS);
    needs.workspace.need(BufferId::Attended, 4 * splits * spec.query_width());
    needs.workspace.need(BufferId::SplitWeights, 8 * splits * spec.heads);
    needs.input(InputSlot::Hidden, 1, spec.query_width());
    if has_head_norms {
        needs.hidden(spec.projected_width());
    }
}

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { cache, segments, .. }: &WorkspaceShape) {
    for layer in cache.layers.iter().filter(|layer| layer.pool != STATE_POOL) {
        workspace.need(BufferId::PageTable(layer.pool), 4 * segments * cache.table_length());
    }
}

impl Recorder<'_> {
    pub(super) fn attention(&self, index: usize, layer: &LayerLayout, spec: AttentionSpec) -> Attention {
        let cache = &self.plan.cache;
        let pool = cache.layers[index].pool;
        Attention {
            spec,
            context: cache.context,
            cache_type: cache.cache_type,
            rotations: layer
                .rotations
                .map(|layout| Rotations { rows: self.per_token(BufferId::Rotations, 8 * layout.pitch), layout }),
            sinks: layer.vectors.sinks.as_ref().map(|sinks| self.vector(sinks)),
            queries: self.per_token(BufferId::Queries, 4 * spec.query_width()),
            cache: self.buffers.get(BufferId::Cache(spec.cache_layer(index))),
            pool,
            page_tables: match spec.indexer {
                Some(indexer) => self.visible_slots(indexer),
                None => self.buffers.get(BufferId::PageTable(pool)),
            },
            gates: spec.has_gate.then(|| self.hidden(spec.projected_width())),
            attended: self.per_token(BufferId::Attended, 4 * spec.query_width()),
            split_weights: self.buffers.get(BufferId::SplitWeights),
        }
    }

    pub(super) fn record_attention(&mut self, index: usize, layer: &LayerLayout, spec: AttentionSpec) {
        let (attention, bias) = (self.attention(index, layer, spec), layer.vectors.qkv_bias.as_ref());
        if let Some(norms) = &layer.vectors.head_norms {
            // An epilogue sees two values at a time, and a norm needs its whole head.
            let (heads, epsilon) = (self.hidden(spec.projected_width()), layer.spec.norm.epsilon);
            self.multiply("qkv", &layer.qkv, bias, InputSlot::Stream, Epilogue::Store(&heads));
            self.graph.push(self.kernels.head_norms(&heads, &self.vector(norms), epsilon, &attention));
        } else {
            self.multiply("qkv", &layer.qkv, bias, InputSlot::Stream, Epilogue::Rope(&attention));
        }
        if let Some(append) = self.kernels.append(&attention) {
            self.graph.push(append);
        }
        for call in self.kernels.attend(&attention, &self.input(InputSlot::Hidden, spec.query_width())) {
            self.graph.push(call);
        }
    }

    pub(super) fn record_attention_output(&mut self, layer: &LayerLayout) {
        let (bias, output) = (layer.vectors.attention_output_bias.as_ref(), self.stream_rows(output_buffer(layer)));
        self.multiply("attention output", &layer.attention_output, bias, InputSlot::Hidden, Epilogue::Add(&output));
    }
}
