//! Keeps the rows of a tentative pass that were guessed right.

use super::cache::MixerCache;
use super::state::{Run, State, part};
use crate::cpu::DeltaNet;
use crate::model::{DeltaNetSpec, Mixer};
use crate::plan::LayerLayout;

pub(super) fn delta_net_of(layer: &LayerLayout, spec: DeltaNetSpec) -> DeltaNet<'_> {
    let vectors = layer.vectors.delta_net.as_ref().expect("the delta rule has vectors");
    DeltaNet {
        spec,
        convolution: &vectors.convolution.values,
        decay: &vectors.decay.values,
        norm: &vectors.norm.values,
        epsilon: layer.spec.norm.epsilon,
    }
}

impl Run<'_, '_> {
    /// Attention's keys and values move into place, and the delta rule runs again over the rows that it kept.
    pub(super) fn commit(&mut self) {
        let (State { caches, guessed, attended, .. }, pass) = (&mut *self.state, &self.pass);
        for (index, layer) in pass.plan.layout.layers.iter().enumerate() {
            for (segment, last) in pass.segments.iter().zip(pass.output_rows) {
                let rows = segment.rows.start..last.row + 1;
                match (&mut caches[index], layer.spec.mixer) {
                    (MixerCache::States(states), Mixer::DeltaNet(spec)) => {
                        let state = states.page(segment.state.expect("each sequence of a recurrent model has a state"));
                        let projected = &mut guessed[index][part(&rows, spec.projected_width())];
                        let out = &mut attended[part(&rows, spec.value_width())];
                        delta_net_of(layer, spec).run(pass.pool, state, projected, segment.position, out);
                    }
                    (MixerCache::Pages(cache), _) => {
                        let page_table = segment.page_tables[pass.plan.cache.layers[index].pool];
                        cache.keep_path(page_table, segment.position + rows.len() - 1, pass.rows[last.row].mask);
                    }
                    (MixerCache::States(_), _) => unreachable!("only the delta rule has states"),
                }
            }
        }
    }
}
