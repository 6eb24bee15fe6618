//! Keeps the rows of a tentative pass that were guessed right.

use super::cache::MixerCache;
use super::recurrent::advance;
use super::state::{Run, State, part};

impl Run<'_, '_> {
    /// Attention's keys and values move into place, and recurrent layers run again over the rows that they kept.
    pub(super) fn commit(&mut self) {
        let (State { caches, guessed, attended, .. }, pass) = (&mut *self.state, &self.pass);
        for (index, layer) in pass.plan.layout.layers.iter().enumerate() {
            for (segment, last) in pass.segments.iter().zip(pass.output_rows) {
                let (rows, mixer) = (segment.rows.start..last.row + 1, layer.spec.mixer);
                match &mut caches[index] {
                    MixerCache::States(states) if mixer.is_recurrent() => {
                        let state = states.page(segment.state.expect("each sequence of a recurrent model has a state"));
                        let projected = &mut guessed[index][part(&rows, mixer.projected_width())];
                        let out = &mut attended[part(&rows, mixer.output_width())];
                        advance(layer, pass.pool, state, projected, segment.position, out);
                    }
                    MixerCache::States(_) => {}
                    MixerCache::Pages(cache) => {
                        let page_table = segment.page_tables[pass.plan.cache.layers[index].pool];
                        cache.keep_path(page_table, segment.position + rows.len() - 1, pass.rows[last.row].mask);
                    }
                }
            }
        }
    }
}
