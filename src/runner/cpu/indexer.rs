//! Chooses what sparse attention sees, on the CPU back end.

use super::state::{Run, State, Visibility, part};
use crate::cpu::{Indexer, Write};
use crate::plan::{CachePart, IndexerLayout, LayerLayout};
use crate::runner::batch::Segment;

impl Run<'_, '_> {
    pub(super) fn run_indexer(&mut self, index: usize, layer: &LayerLayout, layout: &IndexerLayout) {
        let (State { input, caches, visibility, .. }, pass) = (&mut *self.state, &self.pass);
        let Visibility { selector, projected, masks, pages } = visibility;
        let parts = [CachePart::BlockKeys(index), CachePart::OpenBlock(index)].map(|it| pass.plan.cache.index_of(it));
        let [keys, open_blocks] = caches.get_disjoint_mut(parts).expect("each part has a cache of its own");
        let pitch = self.weights.multiply(&layout.projection, input, projected, Write::Store);
        let pairs = pass.rotations.len() / pass.rows.len();
        for Segment { rows, position, page_tables, state, .. } in pass.segments {
            let mut indexer = Indexer {
                spec: layout.spec,
                norms: &layout.norms.values,
                epsilon: layer.spec.norm.epsilon,
                keys: keys.floats(),
                page_table: page_tables[pass.plan.cache.layers[index].pool],
            };
            let open_block =
                open_blocks.floats().page(state.expect("each sequence of a model with an indexer has a state"));
            let projected = &mut projected[part(rows, pitch)];
            indexer.append(projected, &pass.rotations[part(rows, pairs)], *position, open_block);
            selector.select(pass.pool, &indexer, projected, *position, &mut masks[part(rows, *pages)]);
        }
    }
}
