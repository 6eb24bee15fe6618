//! Each step of the forward pass, as the GPU back end records it.

use super::ffn::{DenseBlock, waits_for_host};
use super::graph::Graph;
use super::post_norms::output_buffer;
use super::recorder::Recorder;
use super::tap::Tapped;
use crate::gpu::kernels::Tokens;
use crate::model::{AttentionSpec, NormSpec};
use crate::plan::{
    BufferId, ConnectionLayout, HeadLayout, IndexerLayout, LatentLayout, LayerEmbeddingLayout, LayerLayout,
    MAX_SEGMENTS, MoeLayout, NgramLayout, PredictorLayout, Units, Vector, WeightMatrix,
};
use crate::runner::backend::Work;
use crate::runner::forward::{PostNorm, Steps, forward};

impl Recorder<'_> {
    pub(super) fn record(mut self, work: Work) -> Graph {
        let layout = &self.plan.layout;
        self.record_upload(work);
        match work {
            Work::Forward => {
                self.take_loans();
                forward(layout, &mut self);
                self.repay_loans();
                self.tap(&Tapped::Output, self.residual().rows);
            }
            Work::Head | Work::HeadOfGiven => {
                let head = layout.head.as_ref().expect("a model that is asked for logits has a head");
                self.record_head(head, work == Work::Head);
            }
            Work::Commit => {
                self.record_commit();
                return self.graph;
            }
        }
        self.record_read_back(work);
        self.graph
    }

    /// Attention's keys and values move into place, and recurrent layers run again over the rows that they kept.
    fn record_commit(&mut self) {
        // In a recurrent model only a chain can be guessed, and that lies in place.
        let has_trees = !self.config.is_recurrent();
        for (index, layer) in self.plan.layout.layers.iter().enumerate() {
            if layer.spec.mixer.is_recurrent() {
                self.record_recurrent_again(index, layer);
            } else if let Some(spec) = layer.spec.attention().filter(|spec| has_trees && spec.appended_heads() > 0) {
                self.graph.push(self.kernels.keep_path(&self.attention(index, layer, spec)));
            }
        }
        self.graph.submit();
    }

    /// The layer's units, with the lanes' shares for this program. A GEMM brings all of them to the GPU.
    fn shared_units(&self, layer: &LayerLayout) -> Vec<Units> {
        let rows = if self.kernels.tokens.is_many() { 1 } else { self.rows() };
        match &self.plan.hand_over {
            Some(hand_over) => hand_over.shared_for_rows(&layer.units, rows),
            None => layer.units.clone(),
        }
    }
}

impl Steps for Recorder<'_> {
    fn project_mtp_input(&mut self, projection: &WeightMatrix) {
        self.record_mtp_projection(projection);
    }

    fn project_mtp_streams(&mut self, projection: &WeightMatrix) {
        self.record_mtp_streams(projection);
    }

    fn project_layer_embeddings(&mut self, projection: &WeightMatrix) {
        self.record_layer_projection(projection);
    }

    fn normalise(&mut self, weights: &Vector, norm: NormSpec) {
        self.graph.push(self.kernels.make_input(&self.residual(), &self.norm(weights, norm), &self.stream()));
    }

    fn normalise_for_ffn(&mut self, layer: &LayerLayout) {
        let norm = self.norm(&layer.vectors.ffn_norm, layer.spec.norm);
        let mut call = self.kernels.make_input(&self.residual(), &norm, &self.stream());
        if let Some(exchange) = &self.buffers.exchange
            && !self.kernels.tokens.is_many()
            && waits_for_host(&self.shared_units(layer))
        {
            call = self.kernels.posting_input(call, exchange);
        }
        self.graph.push(call);
    }

    fn clear_streams(&mut self) {
        self.record_clear_streams();
    }

    fn read_streams(&mut self, connection: &ConnectionLayout) {
        self.record_read_streams(connection);
    }

    fn merge_streams(&mut self, connection: &ConnectionLayout) {
        self.record_merge_streams(connection);
    }

    fn add_ngrams(&mut self, layer: &LayerLayout, ngrams: &NgramLayout) {
        self.record_ngrams(layer, ngrams);
    }

    fn select_blocks(&mut self, index: usize, layer: &LayerLayout, indexer: &IndexerLayout) {
        self.record_indexer(index, layer, indexer);
    }

    fn attend(&mut self, index: usize, layer: &LayerLayout, spec: AttentionSpec) {
        self.record_attention(index, layer, spec);
    }

    fn attend_to_latents(&mut self, index: usize, layer: &LayerLayout, latent: &LatentLayout) {
        self.record_latent_attention(index, layer, latent);
    }

    fn advance_state(&mut self, index: usize, layer: &LayerLayout) {
        self.record_recurrent(index, layer);
    }

    fn add_attended(&mut self, layer: &LayerLayout) {
        self.record_attention_output(layer);
    }

    fn predict(&mut self, layer: &LayerLayout, predictor: &PredictorLayout) {
        self.record_predictor(layer, predictor);
    }

    fn choose(&mut self, index: usize, layer: &LayerLayout) -> bool {
        self.record_choice(index, layer)
    }

    fn dense(&mut self, index: usize, layer: &LayerLayout, selected: bool) {
        let mask = selected.then(|| self.mask(layer.spec.ffn.dense_size(), 0));
        let units = self.shared_units(layer);
        for (units, _) in units.iter().zip(&layer.units).filter(|(units, planned)| units.shares != planned.shares) {
            self.graph.handed_over.push((units.shares[0].lane, units.place.bytes));
        }
        self.record_dense(&DenseBlock { layer: index, units: &units, mask, output: output_buffer(layer) });
    }

    fn moe(&mut self, index: usize, layer: &LayerLayout, moe: &MoeLayout, shared: &[Units]) {
        let shared = DenseBlock { layer: index, units: shared, mask: None, output: BufferId::BlockOutput };
        self.record_moe(moe, layer.spec.norm, &shared);
    }

    fn add_bias(&mut self, layer: &LayerLayout, bias: &Vector) {
        self.graph.push(self.kernels.add_bias(&self.stream_rows(output_buffer(layer)), &self.vector(bias)));
    }

    fn gate_layer_embedding(&mut self, index: usize, embedding: &LayerEmbeddingLayout) {
        self.record_layer_embedding(index, embedding);
    }

    fn add_normalised(&mut self, norm: PostNorm) {
        self.record_post_norm(norm);
    }

    /// Submissions must be short, or they trip the watchdog. A token's first one is, so that the GPU starts soon.
    fn end_layer(&mut self, index: usize) {
        let pace = &self.plan.pace;
        let layers = match self.kernels.tokens {
            Tokens::ONE => pace.decoded_layers,
            // A GPU that has not been timed takes a whole token at once, but not all the layers of many long contexts.
            Tokens::Few(rows) => (pace.decoded_layers.min(8 * MAX_SEGMENTS) / rows).max(1),
            _ => 1,
        };
        if index.is_multiple_of(layers) || self.graph.bus_bytes > pace.bus_bytes {
            self.graph.submit();
        }
    }

    fn head(&mut self, head: &HeadLayout) {
        self.record_head(head, true);
    }
}
