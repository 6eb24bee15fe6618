//! From a layer's trace to all that the prepared file holds for it.

use serde::Serialize;

use super::clusters::{self, Touched};
use super::firings::Firings;
use super::predictors::Predictors;
use super::report::LayerReport;
use super::{down, sketch, timed};
use crate::Result;
use crate::format::block::Format;
use crate::format::gguf::Element;
use crate::model::{DenseSpec, DenseWeights, Down, LayerWeights, Matrix, NormSpec, Predictor, Weights};
use crate::runner::Trace;

/// What a layer's fitters go by. Neurons are numbered as in the original model.
pub(super) struct LayerProfile<'a> {
    pub hidden_size: usize,
    pub spec: DenseSpec,
    pub weights: &'a DenseWeights,
    /// The norm before the block, and its weights.
    pub norm: NormSpec,
    pub norm_weights: &'a [f32],
    pub trace: &'a Trace,
    /// The length of each neuron's row of `down`.
    pub down_norms: &'a [f32],
    /// The neuron that comes at each place in the prepared file.
    pub order: &'a [u32],
}

/// A tensor that a fitter adds to a layer. It is written as it is, so rows for neurons must be in their new order.
pub(super) struct Extra {
    /// The last part of its name.
    pub part: &'static str,
    /// The length of a row comes last.
    pub shape: Vec<usize>,
    pub element: Element,
    pub bytes: Vec<u8>,
}

/// Neurons are numbered as in the original model.
pub(super) struct Fitted {
    /// The neuron that comes at each place in the prepared file.
    pub order: Vec<u32>,
    /// `neurons × width`
    pub down: Matrix,
    pub counts: Vec<u32>,
    pub predictor: Option<Predictor>,
    pub extras: Vec<Extra>,
    pub report: LayerReport,
    pub storage: Storage,
}

/// How a layer's neurons are stored.
#[derive(Serialize)]
pub(crate) struct Storage {
    pub down_type: String,
    /// Of gate, up and down.
    pub original_bytes: usize,
    pub prepared_bytes: usize,
    pub clusters_touched: Touched,
}

pub(super) fn fit(
    model: &Weights,
    index: usize,
    trace: &Trace,
    down_format: Format,
    predictors: &mut Predictors,
) -> Result<Fitted> {
    let (layer_spec, weights) = (model.config.layers[index], dense_block(&model.layers[index]));
    let spec = layer_spec.ffn.dense().expect("each layer of a model that is prepared has a dense block");
    let (down, down_norms) = timed("turning down", || down::by_neuron(&weights.down, down_format))?;
    let firings = timed("counting", || Firings::new(spec.activation, &trace.activations, &down_norms));
    let counts = firings.counts();
    let (order, clusters_touched) = timed("clustering", || clusters::order(&firings, &counts));

    let profile = LayerProfile {
        hidden_size: model.config.hidden_size,
        spec,
        norm: layer_spec.norm,
        norm_weights: &model.layers[index].vectors.ffn_norm,
        weights,
        trace,
        down_norms: &down_norms,
        order: &order,
    };
    let mut report = skew_and_sparsity(&counts, firings.tokens);
    let predictor = predictors.next(&profile, &mut report)?;
    let extras = if spec.activation.is_relu() { Vec::new() } else { sketch::fit(&profile, &firings, &mut report)? };

    let (Down::ByOutput(original) | Down::ByNeuron(original)) = &weights.down;
    let kept: usize = input_rows(weights).into_iter().flatten().map(Matrix::file_bytes).sum();
    let storage = Storage {
        down_type: down_format.to_string(),
        original_bytes: kept + original.file_bytes(),
        prepared_bytes: kept + down.file_bytes(),
        clusters_touched,
    };
    Ok(Fitted { order, down, counts, predictor, extras, report, storage })
}

fn skew_and_sparsity(counts: &[u32], tokens: usize) -> LayerReport {
    let mut counts: Vec<_> = counts.iter().map(|&count| f64::from(count)).collect();
    counts.sort_by(|left, right| right.total_cmp(left));
    let [hottest, all] = [&counts[..counts.len() / 5], &counts].map(|counts| counts.iter().sum::<f64>());
    let sparsity = 1.0 - all / (tokens * counts.len()) as f64;
    LayerReport { skew: hottest / all.max(1.0), sparsity, ..LayerReport::default() }
}

pub(super) fn dense_block(layer: &LayerWeights) -> &DenseWeights {
    layer.dense.as_ref().expect("`prepare` refuses a model with experts")
}

/// Gate, and up if there is one.
pub(super) fn input_rows(dense: &DenseWeights) -> [Option<&Matrix>; 2] {
    [Some(&dense.gate), dense.up.as_ref()]
}
