//! The forward pass, written once. The CPU back end runs its steps; the GPU back end records them.

use crate::model::{AttentionSpec, DeltaNetSpec, Mixer, NormSpec};
use crate::plan::{
    ConnectionLayout, HeadLayout, IndexerLayout, LayerLayout, Layout, MoeLayout, NgramLayout, PredictorLayout, Vector,
    WeightMatrix,
};

/// Steps over the residual stream. `index` is the number of the `layer`.
///
/// In a model with several streams, the residual holds only the last block's output, or at first the embedding. That joins
/// the streams when they are next read, so a block adds to the residual in the same way in every model.
pub(super) trait Steps {
    /// residual = projection · the rows that an MTP head is given
    fn project_mtp_input(&mut self, projection: &WeightMatrix);
    /// each stream = projection · its part of the rows that an MTP head is given
    fn project_mtp_streams(&mut self, projection: &WeightMatrix);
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
    /// attended = norm(delta rule(convolution(qkv · input))) × gate, which also advances the layer's states
    fn delta_net(&mut self, index: usize, layer: &LayerLayout, spec: DeltaNetSpec);
    /// residual += attention output · attended + bias
    fn add_attended(&mut self, layer: &LayerLayout);
    /// selected = expand · relu(reduce · residual) ≥ threshold. It overwrites what was attended.
    fn predict(&mut self, layer: &LayerLayout, predictor: &PredictorLayout);
    /// selected = the layer's choice among its sketch's scores, or with no sketch among those selected already.
    /// Says whether anything may be skipped.
    fn choose(&mut self, index: usize, layer: &LayerLayout) -> bool;
    /// residual += down · (activate(gate · input + bias) × (up · input)), over the selected neurons, or all
    fn dense(&mut self, index: usize, layer: &LayerLayout, selected: bool);
    /// residual += Σ weight × expert(input), over those that the router chooses, and any shared expert by its gate
    fn moe(&mut self, index: usize, layer: &LayerLayout, moe: &MoeLayout);
    /// residual += bias
    fn add_bias(&mut self, bias: &Vector);
    /// logits = output · any norm(the residual of each output's row)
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
    for (index, layer) in layout.layers.iter().enumerate() {
        if let Some(ngrams) = &layer.ngrams {
            steps.add_ngrams(layer, ngrams);
        }
        if layer.spec.parallel {
            // The feed-forward block reads the residual before attention adds to it.
            predict(layer, steps);
            mix(index, layer, steps);
            steps.normalise_for_ffn(layer);
            steps.add_attended(layer);
        } else {
            mix(index, layer, steps);
            steps.add_attended(layer);
            match &layer.connections {
                Some([_, connection]) => steps.read_streams(connection),
                None => steps.normalise_for_ffn(layer),
            }
            predict(layer, steps);
        }
        match &layer.moe {
            Some(moe) => steps.moe(index, layer, moe),
            None => {
                let selected = layer.selects() && steps.choose(index, layer);
                steps.dense(index, layer, selected);
            }
        }
        if let Some(bias) = &layer.vectors.down_bias {
            steps.add_bias(bias);
        }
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

fn mix(index: usize, layer: &LayerLayout, steps: &mut impl Steps) {
    match &layer.connections {
        Some([connection, _]) => steps.read_streams(connection),
        None => steps.normalise(&layer.vectors.attention_norm, layer.spec.norm),
    }
    if let Some(indexer) = &layer.indexer {
        steps.select_blocks(index, layer, indexer);
    }
    match layer.spec.mixer {
        Mixer::Attention(spec) => steps.attend(index, layer, spec),
        Mixer::DeltaNet(spec) => steps.delta_net(index, layer, spec),
    }
}

fn predict(layer: &LayerLayout, steps: &mut impl Steps) {
    if let Some(predictor) = &layer.predictor {
        steps.predict(layer, predictor);
    }
}
