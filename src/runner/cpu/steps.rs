//! Each step of the forward pass, as the CPU runs it.

use super::cache::MixerCache;
use super::commit::delta_net_of;
use super::state::{Run, State, part};
use crate::cpu::{Places, Write, add_to_each, attend, normalise_heads};
use crate::model::{Activation, AttentionSpec, DeltaNetSpec, NormSpec};
use crate::plan::{
    Choice, ConnectionLayout, HeadLayout, IndexerLayout, LayerLayout, MoeLayout, NgramLayout, PredictorLayout, Vector,
    WeightMatrix,
};
use crate::runner::backend::Work;
use crate::runner::batch::Segment;
use crate::runner::forward::Steps;

impl Steps for Run<'_, '_> {
    fn project_mtp_input(&mut self, projection: &WeightMatrix) {
        let pitch = self.pass.mtp_input.len() / self.pass.rows.len();
        self.state.passing_input.set(self.pass.mtp_input, projection[0].rows.columns, pitch);
        self.weights.multiply(projection, &self.state.passing_input, self.pass.residual, Write::Store);
    }

    fn project_mtp_streams(&mut self, projection: &WeightMatrix) {
        self.run_mtp_streams(projection);
    }

    fn normalise(&mut self, weights: &Vector, norm: NormSpec) {
        self.state.input.set_normalised(self.pass.residual, self.state.hidden_size, &weights.values, norm);
    }

    fn clear_streams(&mut self) {
        self.run_clear_streams();
    }

    fn read_streams(&mut self, connection: &ConnectionLayout) {
        self.run_merge_streams(connection);
        self.state.input.set(self.pass.residual, self.state.hidden_size, self.state.hidden_size);
        self.pass.residual.fill(0.0);
    }

    fn merge_streams(&mut self, connection: &ConnectionLayout) {
        self.run_merge_streams(connection);
        self.return_streams();
    }

    fn add_ngrams(&mut self, layer: &LayerLayout, ngrams: &NgramLayout) {
        self.run_ngrams(layer, ngrams);
    }

    fn select_blocks(&mut self, index: usize, layer: &LayerLayout, indexer: &IndexerLayout) {
        self.run_indexer(index, layer, indexer);
    }

    fn attend(&mut self, index: usize, layer: &LayerLayout, spec: AttentionSpec) {
        let (state, pass) = (&mut *self.state, &self.pass);
        let (tokens, width) = (pass.rows.len(), spec.query_width());
        let pitch = self.weights.multiply(&layer.qkv, &state.input, &mut state.qkv, Write::Store);
        let (qkv, attended) = (&mut state.qkv[..tokens * pitch], &mut state.attended[..tokens * width]);
        if let Some(bias) = &layer.vectors.qkv_bias {
            add_to_each(qkv, &bias.values);
        }
        if let Some(norms) = &layer.vectors.head_norms {
            normalise_heads(qkv, &norms.values, spec, layer.spec.norm.epsilon);
        }
        let MixerCache::Pages(cache) = &mut state.caches[index] else { unreachable!("attention has pages") };
        let pairs = pass.rotations.len() / tokens;
        for Segment { rows, position, page_tables, .. } in pass.segments {
            let page_table = page_tables[pass.plan.cache.layers[index].pool];
            let (qkv, attended) = (&mut qkv[part(rows, pitch)], &mut attended[part(rows, width)]);
            let own_rows = &pass.rows[rows.clone()];
            let visible = spec.indexer.map(|_| state.visibility.masks_of(rows));
            let places = Places { page_table, first: *position, mask: &|row| own_rows[row].mask, visible };
            attend(pass.pool, cache, places, qkv, &pass.rotations[part(rows, pairs)], attended);
        }
        state.passing_input.set(attended, width, width);
    }

    fn delta_net(&mut self, index: usize, layer: &LayerLayout, spec: DeltaNetSpec) {
        let (state, pass, width) = (&mut *self.state, &self.pass, spec.value_width());
        let MixerCache::States(states) = &mut state.caches[index] else { unreachable!("the delta rule has states") };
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
            delta_net_of(layer, spec).run(pass.pool, own, projected, *position, out);
        }
        state.passing_input.set(&state.attended[..pass.rows.len() * width], width, width);
    }

    fn add_attended(&mut self, layer: &LayerLayout) {
        self.weights.multiply(&layer.attention_output, &self.state.passing_input, self.pass.residual, Write::Add);
        if let Some(bias) = &layer.vectors.attention_output_bias {
            self.add_bias(bias);
        }
    }

    fn predict(&mut self, _layer: &LayerLayout, predictor: &PredictorLayout) {
        let state = &mut *self.state;
        state.passing_input.set(self.pass.residual, state.hidden_size, state.hidden_size);
        let rank = self.weights.multiply(&predictor.reduce, &state.passing_input, &mut state.hidden, Write::Store);
        let reduced = &mut state.hidden[..self.pass.rows.len() * rank];
        for value in reduced.iter_mut() {
            *value = Activation::Relu.apply(*value);
        }
        state.passing_input.set(reduced, rank, rank);
        self.weights.multiply(&predictor.expand, &state.passing_input, &mut state.scores, Write::Store);
    }

    fn choose(&mut self, index: usize, layer: &LayerLayout) -> bool {
        let State { input, scores, sketchers, .. } = &mut *self.state;
        let Some(&Choice { always, picks }) = self.pass.choices.get(index) else { return true };
        if layer.sketch.is_some() && !self.pass.rows.iter().any(|row| row.is_sketched) {
            return false;
        }
        let (always, ffn_size) = (always as usize, layer.spec.ffn.dense_size());
        for (token, scores) in scores.chunks_mut(ffn_size).take(self.pass.rows.len()).enumerate() {
            if layer.sketch.is_some() && !self.pass.rows[token].is_sketched {
                scores.fill(f32::INFINITY);
                continue;
            }
            if let (Some(sketch), Some(sketcher), true) = (&layer.sketch, &mut sketchers[index], always < ffn_size) {
                sketcher.set_input(input.floats(token), &sketch.input.values);
                for shard in &sketch.records {
                    let first = always.saturating_sub(shard.first_row).min(shard.rows.rows);
                    let records = self.weights.store.rows(shard.place, shard.rows).slice(first..shard.rows.rows);
                    sketcher.score(self.weights.pool, records, &mut scores[shard.first_row + first..]);
                }
                sketcher.pick(&mut scores[always..], picks as usize);
            }
            scores[..always].fill(f32::INFINITY);
        }
        true
    }

    fn dense(&mut self, index: usize, layer: &LayerLayout, selected: bool) {
        if self.outcome.is_ok() {
            self.outcome = self.run_dense(index, layer, selected);
        }
    }

    fn moe(&mut self, index: usize, layer: &LayerLayout, moe: &MoeLayout) {
        if self.outcome.is_ok() {
            self.outcome = self.run_moe(index, moe, &layer.units);
        }
    }

    fn add_bias(&mut self, bias: &Vector) {
        add_to_each(self.pass.residual, &bias.values);
    }

    fn head(&mut self, head: &HeadLayout) {
        let State { hidden_size, output_norm, input, block_output, .. } = &mut *self.state;
        let rows = &mut block_output[..self.pass.output_rows.len() * *hidden_size];
        for (output, out) in self.pass.output_rows.iter().zip(rows.chunks_mut(*hidden_size)) {
            out.copy_from_slice(&self.pass.residual[output.row * *hidden_size..][..*hidden_size]);
        }
        match head.norm.as_ref().filter(|_| self.pass.work != Work::HeadOfGiven) {
            Some(norm) => input.set_normalised(rows, *hidden_size, &norm.values, *output_norm),
            None => input.set(rows, *hidden_size, *hidden_size),
        }
        self.weights.multiply(&head.output, input, &mut self.pass.outputs.logits, Write::Store);
    }
}
