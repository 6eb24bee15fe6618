//! Each step of the forward pass, as the CPU runs it.

use super::state::{Run, State, output_of};
use crate::cpu::{Write, add_to_each, cap_softly};
use crate::model::{Activation, AttentionSpec, NormSpec};
use crate::plan::{
    Choice, ConnectionLayout, HeadLayout, IndexerLayout, LatentLayout, LayerEmbeddingLayout, LayerLayout, MoeLayout,
    NgramLayout, PredictorLayout, Units, Vector, WeightMatrix,
};
use crate::runner::backend::Work;
use crate::runner::forward::{PostNorm, Steps};

impl Steps for Run<'_, '_> {
    fn project_mtp_input(&mut self, projection: &WeightMatrix) {
        let pitch = self.pass.mtp_input.len() / self.pass.rows.len();
        self.state.passing_input.set(self.pass.mtp_input, projection[0].rows.columns, pitch);
        self.weights.multiply(projection, &self.state.passing_input, self.pass.residual, Write::Store);
    }

    fn project_mtp_streams(&mut self, projection: &WeightMatrix) {
        self.run_mtp_streams(projection);
    }

    fn project_layer_embeddings(&mut self, projection: &WeightMatrix) {
        let State { hidden_size, input, layer_projections, .. } = &mut *self.state;
        input.set(self.pass.residual, *hidden_size, *hidden_size);
        self.weights.multiply(projection, input, layer_projections, Write::Store);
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
        self.run_attention(index, layer, spec);
    }

    fn attend_to_latents(&mut self, index: usize, layer: &LayerLayout, latent: &LatentLayout) {
        self.run_latent_attention(index, layer, latent);
    }

    fn advance_state(&mut self, index: usize, layer: &LayerLayout) {
        self.run_recurrent(index, layer);
    }

    fn add_attended(&mut self, layer: &LayerLayout) {
        let out = output_of(layer, &mut self.state.block_output, self.pass.residual);
        let write = if layer.has_post_norms() { Write::Store } else { Write::Add };
        self.weights.multiply(&layer.attention_output, &self.state.passing_input, out, write);
        if let Some(bias) = &layer.vectors.attention_output_bias {
            self.add_bias(layer, bias);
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

    fn moe(&mut self, index: usize, layer: &LayerLayout, moe: &MoeLayout, shared: &[Units]) {
        if self.outcome.is_ok() {
            self.outcome = self.run_moe(index, layer.spec.norm, moe, shared);
        }
    }

    fn add_bias(&mut self, layer: &LayerLayout, bias: &Vector) {
        add_to_each(output_of(layer, &mut self.state.block_output, self.pass.residual), &bias.values);
    }

    fn gate_layer_embedding(&mut self, index: usize, embedding: &LayerEmbeddingLayout) {
        self.run_layer_embedding(index, embedding);
    }

    fn add_normalised(&mut self, norm: PostNorm) {
        self.run_post_norm(norm);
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
        let logits = &mut self.pass.outputs.logits;
        let vocab_size = self.weights.multiply(&head.output, input, logits, Write::Store);
        if let Some(cap) = head.logit_cap {
            cap_softly(&mut logits[..input.tokens() * vocab_size], cap);
        }
    }
}
