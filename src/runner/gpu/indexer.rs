//! Records the indexer of a layer's sparse attention.

use super::recorder::{Needs, Recorder};
use crate::gpu::Binding;
use crate::gpu::kernels::{BlockSearch, Epilogue, Indexer};
use crate::model::{IndexerSpec, LayerSpec};
use crate::plan::{BufferId, CachePart, IndexerLayout, InputSlot, LayerLayout, Workspace, WorkspaceShape};

pub(super) fn declare_activations(needs: &mut Needs, spec: IndexerSpec) {
    needs.hidden(spec.projected_width());
    needs.floats(BufferId::Queries, spec.heads * spec.head_size);
    needs.floats(BufferId::VisibleSlots, spec.most_visible());
}

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { weights, cache, chunk, .. }: &WorkspaceShape) {
    for spec in weights.config.layers.iter().filter_map(LayerSpec::indexer) {
        let search = BlockSearch::new(spec, cache.context);
        let tokens = chunk.min(search.scored_tokens);
        workspace.need(BufferId::BlockScores, 4 * tokens * search.blocks);
        workspace.need(BufferId::BlockCandidates, 8 * tokens * search.candidates());
    }
}

impl Recorder<'_> {
    /// Each token's list of the slots that it sees.
    pub(super) fn visible_slots(&self, spec: IndexerSpec) -> Binding {
        self.per_token(BufferId::VisibleSlots, 4 * spec.most_visible())
    }

    pub(super) fn record_indexer(&mut self, index: usize, layer: &LayerLayout, layout: &IndexerLayout) {
        let (spec, pool) = (layout.spec, self.plan.cache.layers[index].pool);
        let indexer = Indexer {
            search: BlockSearch::new(spec, self.plan.cache.context),
            norms: self.vector(&layout.norms),
            epsilon: layer.spec.norm.epsilon,
            projected: self.hidden(spec.projected_width()),
            rotations: self.float_rows(BufferId::Rotations, 2 * self.config.rotation_pairs()),
            keys: self.cache_part(CachePart::BlockKeys(index)),
            pool,
            page_tables: self.buffers.get(BufferId::PageTable(pool)),
            open_blocks: self.cache_part(CachePart::OpenBlock(index)),
            queries: self.per_token(BufferId::Queries, 4 * spec.heads * spec.head_size),
            scores: self.buffers.get(BufferId::BlockScores),
            candidates: self.buffers.get(BufferId::BlockCandidates),
            visible: self.visible_slots(spec),
        };
        self.multiply("indexer", &layout.projection, None, InputSlot::Stream, Epilogue::Store(&indexer.projected));
        for call in self.kernels.select_blocks(&indexer, self.rows()) {
            self.graph.push(call);
        }
    }
}
