//! A layer's attention on the CPU back end, of the usual kind or over latents.

use super::cache::MixerCache;
use super::state::{LatentScratch, Run, State, Visibility, part};
use crate::cpu::{
    Attention, ByHead, Latent, Places, Rotations, Write, add_to_each, multiply_heads, normalise, normalise_heads,
};
use crate::model::{AttentionSpec, LatentSpec, Norm};
use crate::plan::{LatentLayout, LayerLayout};
use crate::runner::backend::Pass;
use crate::runner::batch::Segment;

/// The attention of the layer at `index`, once its rows have been projected.
struct Projected<'a> {
    index: usize,
    layer: &'a LayerLayout,
    spec: AttentionSpec,
    /// `[token][projected_width]`
    qkv: &'a mut [f32],
}

impl Projected<'_> {
    /// Runs each segment. `out` is `[token][output_width]`.
    fn attend(self, pass: &Pass, caches: &mut [MixerCache], visibility: &Visibility, out: &mut [f32]) {
        let Self { index, layer, spec, qkv } = self;
        let MixerCache::Pages(cache) = &mut caches[spec.cache_layer(index)] else {
            unreachable!("attention has pages")
        };
        let sinks = layer.vectors.sinks.as_ref().map(|sinks| &*sinks.values);
        for Segment { rows, position, page_tables, .. } in pass.segments {
            let layout = layer.rotations.filter(|_| spec.has_rope);
            let rotations = layout.map(|layout| Rotations { layout, rows: &pass.rotations[part(rows, layout.pitch)] });
            let (own_rows, page_table) = (&pass.rows[rows.clone()], page_tables[pass.plan.cache.layers[index].pool]);
            let visible = spec.indexer.map(|_| visibility.masks_of(rows));
            let places = Places { page_table, first: *position, mask: &|row| own_rows[row].mask, visible };
            let (qkv, out) = (&mut qkv[part(rows, spec.projected_width())], &mut out[part(rows, spec.output_width())]);
            Attention { spec, rotations, sinks }.run(pass.pool, cache, places, qkv, out);
        }
    }
}

impl Run<'_, '_> {
    pub(super) fn run_attention(&mut self, index: usize, layer: &LayerLayout, spec: AttentionSpec) {
        let State { input, passing_input, qkv, attended, caches, visibility, .. } = &mut *self.state;
        let (tokens, width) = (self.pass.rows.len(), spec.output_width());
        let pitch = self.weights.multiply(&layer.qkv, input, qkv, Write::Store);
        let qkv = &mut qkv[..tokens * pitch];
        if let Some(bias) = &layer.vectors.qkv_bias {
            for row in qkv.chunks_mut(pitch) {
                add_to_each(&mut row[..bias.values.len()], &bias.values);
            }
        }
        if let Some(norms) = &layer.vectors.head_norms {
            normalise_heads(qkv, &norms.values, spec, layer.spec.norm.epsilon);
        }
        Projected { index, layer, spec, qkv }.attend(&self.pass, caches, visibility, attended);
        passing_input.set(&attended[..tokens * width], width, width);
    }

    pub(super) fn run_latent_attention(&mut self, index: usize, layer: &LayerLayout, latent: &LatentLayout) {
        self.make_latent_rows(layer, latent);
        let State { passing_input, attended: values, caches, visibility, latent: scratch, .. } = &mut *self.state;
        let (tokens, spec, width) = (self.pass.rows.len(), latent.spec.attention(), latent.spec.output_width());
        let LatentScratch { input, rows, attended, .. } = scratch;
        Projected { index, layer, spec, qkv: rows }.attend(&self.pass, caches, visibility, attended);

        let floats = &attended[..tokens * spec.output_width()];
        let latents = ByHead { floats, head_pitch: spec.value_size(), token_pitch: spec.output_width() };
        let out =
            ByHead { floats: &mut values[..tokens * width], head_pitch: latent.spec.value_size, token_pitch: width };
        let value_up = self.weights.store.rows(latent.value_up.place, latent.value_up.rows);
        multiply_heads(self.pass.pool, value_up, spec.heads, input, &latents, out);
        passing_input.set(&values[..tokens * width], width, width);
    }

    /// Leaves each token's queries and key in the scratch rows, as attention over the latents takes them.
    fn make_latent_rows(&mut self, layer: &LayerLayout, latent: &LatentLayout) {
        let State { input: layer_input, qkv, latent: LatentScratch { input, queries, rows, .. }, .. } =
            &mut *self.state;
        let (tokens, spec, attention) = (self.pass.rows.len(), latent.spec, latent.spec.attention());
        let pitch = self.weights.multiply(&layer.qkv, layer_input, qkv, Write::Store);
        let projected = &mut qkv[..tokens * pitch];
        let (floats, token_pitch) = match &latent.query_up {
            Some((norm, matrix)) => {
                for row in projected.chunks_mut(pitch) {
                    normalise(&mut row[..spec.latent_start()], Norm::Rms, &norm.values, LatentSpec::EPSILON);
                }
                input.set(projected, spec.latent_start(), pitch);
                let width = self.weights.multiply(matrix, input, queries, Write::Store);
                (&queries[..tokens * width], width)
            }
            None => (&*projected, pitch),
        };
        let queries = ByHead { floats, head_pitch: spec.nope_size + spec.rope_size, token_pitch };

        let (rows, row_pitch) = (&mut rows[..tokens * attention.projected_width()], attention.projected_width());
        let rotations =
            Rotations { layout: layer.rotations.expect("latent attention has RoPE"), rows: self.pass.rotations };
        let steps = Latent { spec, norm: &latent.latent_norm.values, rotations };
        for (token, row) in rows.chunks_mut(row_pitch).enumerate() {
            steps.fill_row(
                token,
                &floats[token * token_pitch..],
                &projected[token * pitch + spec.latent_start()..],
                row,
            );
        }
        let key_up = self.weights.store.rows(latent.key_up.place, latent.key_up.rows);
        let out = ByHead { floats: rows, head_pitch: attention.head_size, token_pitch: row_pitch };
        multiply_heads(self.pass.pool, key_up, spec.heads, input, &queries, out);
    }
}
