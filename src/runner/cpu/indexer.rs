//! Chooses what sparse attention sees, on the CPU back end.

use std::ops::Range;

use super::state::{Run, State, part};
use crate::cpu::{BlockSelector, Indexer, Write};
use crate::model::Config;
use crate::plan::{CacheLayout, CachePart, IndexerLayout, LayerLayout};
use crate::runner::batch::Segment;

/// Which positions each row of a batch sees in the layer in hand. It is empty in a model with no indexer.
pub(super) struct Visibility {
    selector: BlockSelector,
    /// `[token][projected_width]` of the indexer.
    projected: Vec<f32>,
    /// `[token][pages]` of a bit for each position.
    masks: Vec<u64>,
    pages: usize,
}

impl Visibility {
    pub(super) fn new(config: &Config, cache: &CacheLayout, rows: usize) -> Self {
        let blocks = config.most(|layer| layer.indexer().map_or(0, |indexer| cache.context / indexer.block_tokens));
        let width = config.most(|layer| layer.indexer().map_or(0, |indexer| indexer.projected_width()));
        let pages = if width > 0 { cache.table_length() } else { 0 };
        Self {
            selector: BlockSelector::new(blocks),
            projected: vec![0.0; rows * width],
            masks: vec![0; rows * pages],
            pages,
        }
    }

    pub(super) fn masks_of(&self, rows: &Range<usize>) -> &[u64] {
        &self.masks[part(rows, self.pages)]
    }
}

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
