//! The forward pass, written once. The CPU back end runs its steps; the GPU back end records them.

use crate::model::{AttentionSpec, Ffn, Mixer, NormSpec};
use crate::plan::{
    ConnectionLayout, HeadLayout, IndexerLayout, LatentLayout, LayerEmbeddingLayout, LayerLayout, Layout, MoeLayout,
    NgramLayout, PredictorLayout, Units, Vector, WeightMatrix,
};

/// An RMS norm between a block's output and the residual stream.
#[derive(Clone, Copy)]
pub(super) struct PostNorm<'a> {
    pub weights: &'a Vector,
    pub epsilon: f32,
    /// The weights of the norms that a shared expert's output and the routed experts' each pass through first.
    pub branches: Option<&'a Vector>,
    /// What the whole stream is then multiplied by.
    pub scale: f32,
}

impl<'a> PostNorm<'a> {
    fn new(layer: &LayerLayout, weights: &'a Vector) -> Self {
        Self { weights, epsilon: layer.spec.post_norm_epsilon, branches: None, scale: 1.0 }
    }
}

/// Steps over the residual stream. `index` is the number of the `layer`. A block's `output` is the residual itself, unless the
/// layer has norms after its blocks. It then starts as zero.
///
/// In a model with several streams, the residual holds only the last block's output, or at first the embedding. That joins
/// the streams when they are next read, so a block adds to the residual in the same way in every model.
pub(super) trait Steps {
    /// residual = projection · the rows that an MTP head is given
    fn project_mtp_input(&mut self, projection: &WeightMatrix);
    /// each stream = projection · its part of the rows that an MTP head is given
    fn project_mtp_streams(&mut self, projection: &WeightMatrix);
    /// each layer's projection = its part of projection · residual
    fn project_layer_embeddings(&mut self, projection: &WeightMatrix);
    /// input = norm(residual)
    fn normalise(&mut self, weights: &Vector, norm: NormSpec);
    /// As `normalise`, for the layer's feed-forward block, whose lanes may want their input early.
    fn normalise_for_ffn(&mut self, layer: &LayerLayout) {
        self.normalise(&layer.vectors.ffn_norm, layer.spec.norm);
    }
    /// streams = 0, and their gains = 1
    fn clear_streams(&mut self);
    /// streams += gains × residual; residual = 0; input = mean(norm(streams) × gates); gains = those of this block
    fn read_streams(&mut self, connection: &ConnectionLayout);
    /// streams += gains × residual; residual = mean(norm(streams) × gates)
    fn merge_streams(&mut self, connection: &ConnectionLayout);
    /// streams += gated + silu(convolution(norm(gated))), where each stream's match with its key gates the n-grams' value
    fn add_ngrams(&mut self, layer: &LayerLayout, ngrams: &NgramLayout);
    /// visible = each token's best blocks and its unfinished one, which also adds to the keys of the layer's blocks
    fn select_blocks(&mut self, index: usize, layer: &LayerLayout, indexer: &IndexerLayout);
    /// attended = attention(rope(head norms(qkv · input + bias))) × any gate, which also appends to the layer's cache
    fn attend(&mut self, index: usize, layer: &LayerLayout, spec: AttentionSpec);
    /// attended = value up · attention(key up · queries, latents), which also appends to the layer's cache
    fn attend_to_latents(&mut self, index: usize, layer: &LayerLayout, latent: &LatentLayout);
    /// attended = the gated norm of the delta rule or Mamba-2 over convolution(qkv · input), which also advances the states
    fn advance_state(&mut self, index: usize, layer: &LayerLayout);
    /// output += attention output · attended + bias
    fn add_attended(&mut self, layer: &LayerLayout);
    /// selected = expand · relu(reduce · residual) ≥ threshold. It overwrites what was attended.
    fn predict(&mut self, layer: &LayerLayout, predictor: &PredictorLayout);
    /// selected = the layer's choice among its sketch's scores, or with no sketch among those selected already.
    /// Says whether anything may be skipped.
    fn choose(&mut self, index: usize, layer: &LayerLayout) -> bool;
    /// output += down · (activate(gate · input + bias) × (up · input)), over the selected neurons, or all
    fn dense(&mut self, index: usize, layer: &LayerLayout, selected: bool);
    /// residual += Σ weight × expert(input), over those that the router chooses, and the `shared` expert by any gate.
    /// If the branches have norms, the router reads its own, and the sum is kept apart as the routed output.
    fn moe(&mut self, index: usize, layer: &LayerLayout, moe: &MoeLayout, shared: &[Units]);
    /// output += bias
    fn add_bias(&mut self, layer: &LayerLayout, bias: &Vector);
    /// output = matrix · (gelu(gate · residual) × (norm(the layer's projection) + its part of the table's row))
    fn gate_layer_embedding(&mut self, index: usize, embedding: &LayerEmbeddingLayout);
    /// residual = (residual + norm(output)) × scale. With branches, output = norm(output) + norm(routed output) comes first.
    fn add_normalised(&mut self, norm: PostNorm);
    /// Follows a layer's last step.
    fn end_layer(&mut self, _index: usize) {}
    /// logits = any cap(head · any norm(the residual of each row that is asked for))
    fn head(&mut self, head: &HeadLayout);
}

pub(super) fn forward(layout: &Layout, steps: &mut impl Steps) {
    if layout.layers[0].connections.is_some() {
        steps.clear_streams();
    }
    if let Some(projection) = &layout.mtp_projection {
        steps.project_mtp_input(projection);
    }
    if let Some(mtp) = &layout.mtp_streams {
        steps.project_mtp_streams(&mtp.projection);
    }
    if let Some(projection) = &layout.layer_projection {
        steps.project_layer_embeddings(projection);
    }
    for (index, layer) in layout.layers.iter().enumerate() {
        if let Some(ngrams) = &layer.ngrams {
            steps.add_ngrams(layer, ngrams);
        }
        if layer.spec.parallel {
            parallel_blocks(index, layer, steps);
        } else {
            mixer_block(index, layer, steps);
            ffn_block(index, layer, steps);
        }
        steps.end_layer(index);
    }
    if let Some(mtp) = &layout.mtp_streams {
        steps.merge_streams(&mtp.connection);
    }
    if let Some(head) = &layout.head {
        if let Some(connection) = &head.connection {
            steps.merge_streams(connection);
        }
        steps.head(head);
    }
}

/// The feed-forward block reads the residual before attention adds to it.
fn parallel_blocks(index: usize, layer: &LayerLayout, steps: &mut impl Steps) {
    predict(layer, steps);
    mix(index, layer, steps);
    steps.normalise_for_ffn(layer);
    steps.add_attended(layer);
    feed_forward(index, layer, steps);
}

fn mixer_block(index: usize, layer: &LayerLayout, steps: &mut impl Steps) {
    if layer.spec.mixer == Mixer::None {
        return;
    }
    mix(index, layer, steps);
    steps.add_attended(layer);
    if let Some(norms) = &layer.vectors.post_norms {
        steps.add_normalised(PostNorm::new(layer, &norms.attention));
    }
}

fn ffn_block(index: usize, layer: &LayerLayout, steps: &mut impl Steps) {
    if layer.spec.ffn == Ffn::None {
        return;
    }
    match &layer.connections {
        Some([_, connection]) => steps.read_streams(connection),
        None => steps.normalise_for_ffn(layer),
    }
    predict(layer, steps);
    feed_forward(index, layer, steps);

    let Some(norms) = &layer.vectors.post_norms else { return };
    let branches = layer.vectors.moe.branch_norms.as_ref().map(|norms| &norms.outputs);
    let mut last_norm = PostNorm { branches, ..PostNorm::new(layer, &norms.ffn) };
    if let Some(embedding) = &layer.embedding {
        steps.add_normalised(last_norm);
        steps.gate_layer_embedding(index, embedding);
        last_norm = PostNorm::new(layer, &embedding.post_norm);
    }
    steps.add_normalised(PostNorm { scale: norms.layer_scale, ..last_norm });
}

fn mix(index: usize, layer: &LayerLayout, steps: &mut impl Steps) {
    match &layer.connections {
        Some([connection, _]) => steps.read_streams(connection),
        None => steps.normalise(&layer.vectors.attention_norm, layer.spec.norm),
    }
    if let Some(indexer) = &layer.indexer {
        steps.select_blocks(index, layer, indexer);
    }
    match (layer.spec.mixer, &layer.latent) {
        (_, Some(latent)) => steps.attend_to_latents(index, layer, latent),
        (Mixer::Attention(spec), _) => steps.attend(index, layer, spec),
        _ => steps.advance_state(index, layer),
    }
}

fn feed_forward(index: usize, layer: &LayerLayout, steps: &mut impl Steps) {
    let Some(moe) = &layer.moe else {
        let selected = layer.selects() && steps.choose(index, layer);
        steps.dense(index, layer, selected);
        if let Some(bias) = &layer.vectors.down_bias {
            steps.add_bias(layer, bias);
        }
        return;
    };
    match &moe.vectors.branch_norms {
        Some(norms) => {
            steps.dense(index, layer, false);
            steps.normalise(&norms.experts, layer.spec.norm);
            steps.moe(index, layer, moe, &[]);
        }
        None => steps.moe(index, layer, moe, &layer.units),
    }
}

fn predict(layer: &LayerLayout, steps: &mut impl Steps) {
    if let Some(predictor) = &layer.predictor {
        steps.predict(layer, predictor);
    }
}
