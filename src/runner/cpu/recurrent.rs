//! The delta rule and Mamba-2 on the CPU back end.

use super::cache::MixerCache;
use super::state::{Run, part};
use crate::cpu::{DeltaNet, Mamba, Pool, Write};
use crate::model::Mixer;
use crate::plan::LayerLayout;
use crate::runner::batch::Segment;

/// Advances a sequence's `state` in a recurrent `layer` over some `projected` rows, the first of which is at `position`.
pub(super) fn advance(
    layer: &LayerLayout,
    pool: &Pool,
    state: &mut [f32],
    projected: &mut [f32],
    position: usize,
    out: &mut [f32],
) {
    let (vectors, epsilon) = (layer.vectors.recurrent.as_ref().expect("it has vectors"), layer.spec.norm.epsilon);
    let [convolution, decay, norm] = [&vectors.convolution, &vectors.decay, &vectors.norm].map(|it| &*it.values);
    match layer.spec.mixer {
        Mixer::DeltaNet(spec) => {
            DeltaNet { spec, convolution, decay, norm, epsilon }.run(pool, state, projected, position, out)
        }
        Mixer::Mamba(spec) => {
            Mamba { spec, convolution, decay, norm, epsilon }.run(pool, state, projected, position, out)
        }
        _ => unreachable!("no other mixer is recurrent"),
    }
}

impl Run<'_, '_> {
    pub(super) fn run_recurrent(&mut self, index: usize, layer: &LayerLayout) {
        let (state, pass, width) = (&mut *self.state, &self.pass, layer.spec.mixer.output_width());
        let MixerCache::States(states) = &mut state.caches[index] else { unreachable!("a recurrent layer has states") };
        let pitch = self.weights.multiply(&layer.qkv, &state.input, &mut state.qkv, Write::Store);
        if pass.is_tentative {
            state.qkv[..pass.rows.len() * pitch].clone_into(&mut state.guessed[index]);
        }
        for Segment { rows, position, state: page, .. } in pass.segments {
            let mut own = states.page(page.expect("each sequence of a recurrent model has a state"));
            if pass.is_tentative {
                (*own).clone_into(&mut state.tentative_state);
                own = &mut state.tentative_state;
            }
            let (projected, out) = (&mut state.qkv[part(rows, pitch)], &mut state.attended[part(rows, width)]);
            advance(layer, pass.pool, own, projected, *position, out);
        }
        state.passing_input.set(&state.attended[..pass.rows.len() * width], width, width);
    }
}
