//! The forward pass, written once. The CPU back end runs its steps; the GPU back end records them.

use crate::model::Weights;
use crate::plan::{Layout, PredictorLayout, Product, Units};
use crate::text::Candidate;

/// The tokens of one forward pass.
pub(super) struct Pass<'a> {
    /// Of the first token.
    pub position: usize,
    pub tokens: usize,
    /// The least score of the predictor that selects a neuron.
    pub threshold: f32,
    /// `[token][width]`. It holds the embeddings, and a back end may use it as the residual stream.
    pub residual: &'a mut [f32],
    /// `[token][head_size / 2]` of cosine and sine.
    pub rotations: &'a [[f32; 2]],
    /// Only the highest logits are needed.
    pub shortlist_will_do: bool,
}

/// What a pass says of the next token.
pub(super) struct Scores {
    /// `[vocabulary]`. Stale if there is a shortlist.
    pub logits: Vec<f32>,
    /// Empty, unless the back end picked the highest logits itself and found all of them finite.
    pub shortlist: Vec<Candidate>,
}

/// Steps over the residual stream and the input of the next product. Norms are numbered as in [`norms`].
pub(super) trait Steps {
    /// input = norm(residual)
    fn normalise(&mut self, norm: usize);
    /// input = attention(rope(qkv · input)), which also appends to the layer's cache
    fn attend(&mut self, layer: usize, qkv: &Product);
    /// residual += product · input
    fn add_product(&mut self, product: &Product);
    /// selected = expand · relu(reduce · residual) ≥ threshold
    fn select(&mut self, predictor: &PredictorLayout);
    /// residual += down · (activate(gate · input) × (up · input)), over the neurons selected in this layer, or all
    fn feed_forward(&mut self, layer: usize, units: &[Units], selected: bool);
    /// logits = output · norm(the last token's residual)
    fn logits(&mut self, norm: usize, output: &Product);
}

pub(super) fn forward(layout: &Layout, steps: &mut impl Steps) {
    for (index, layer) in layout.layers.iter().enumerate() {
        steps.normalise(2 * index);
        steps.attend(index, &layer.qkv);
        steps.add_product(&layer.attention_output);
        if let Some(predictor) = &layer.predictor {
            steps.select(predictor);
        }
        steps.normalise(2 * index + 1);
        steps.feed_forward(index, &layer.units, layer.predictor.is_some());
    }
    steps.logits(2 * layout.layers.len(), &layout.output);
}

/// The weights of every norm, in the order of the forward pass.
pub(super) fn norms(weights: &Weights) -> Vec<Vec<f32>> {
    let layers = weights.layers.iter().flat_map(|layer| [&layer.attention_norm, &layer.ffn_norm]);
    let read = |norm: &crate::model::Matrix| {
        let mut values = vec![0.0; norm.columns];
        norm.read_row(0, &mut values);
        values
    };
    layers.chain([&weights.output_norm]).map(read).collect()
}
