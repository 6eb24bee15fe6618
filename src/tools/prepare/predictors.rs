//! Gives each layer of a ReLU-family model its classifier: the model's own, or a new one.

use super::classifier::{self, Allowance, FORMAT, Gates, Scores};
use super::down::in_memory;
use super::layer::{LayerProfile, dense_block, input_rows};
use super::outline::shape;
use super::report::LayerReport;
use crate::Result;
use crate::model::prepared::Original;
use crate::model::{Down, Matrix, Predictor};

pub(super) struct Predictors {
    /// `None` if none are to be fitted.
    allowance: Option<Allowance>,
    /// The threshold of the model's own predictors.
    threshold: f32,
}

impl Predictors {
    pub(super) fn new(original: &Original, refit: bool) -> Self {
        let weights = &original.weights;
        let wanted = weights.config.is_relu() && (refit || weights.layers[0].predictor().is_none());
        let allowance = wanted.then(|| Allowance::new(model_bytes(original), weights.layers.len()));
        Self { allowance, threshold: weights.predictor_threshold }
    }

    pub(super) fn are_fitted(&self) -> bool {
        self.allowance.is_some()
    }

    /// The shape of a classifier that takes a layer's whole allowance, if any are to be fitted.
    pub(super) fn largest(&self, width: usize, neurons: usize) -> Result<Option<Predictor>> {
        let Some(rank) = self.allowance.as_ref().map(|it| it.most_rank(width, neurons)) else { return Ok(None) };
        Ok(Some(Predictor { reduce: shape(FORMAT, rank, width)?, expand: shape(FORMAT, neurons, rank)? }))
    }

    /// Layers come in their order. Neurons are numbered as in the original model.
    pub(super) fn next(&mut self, profile: &LayerProfile, report: &mut LayerReport) -> Result<Option<Predictor>> {
        let LayerProfile { hidden_size, spec, weights, trace, .. } = profile;
        let (inputs, activations) = (&trace.predictor_inputs, &trace.activations);
        let (predictor, Scores { picked, recall, energy_kept }) = match (&mut self.allowance, &weights.predictor) {
            (Some(allowance), _) => {
                let fitted =
                    allowance.fit(Gates::of(weights, profile.norm.kind, profile.norm_weights)?, inputs, activations)?;
                let matrix = |rows, columns, bytes| in_memory(FORMAT, rows, columns, |out| out.copy_from_slice(bytes));
                let reduce = matrix(fitted.rank, *hidden_size, &fitted.reduce)?;
                (Predictor { reduce, expand: matrix(spec.ffn_size, fitted.rank, &fitted.expand)? }, fitted.scores)
            }
            (None, Some(own)) => (own.clone(), classifier::judge(own, self.threshold, inputs, activations)?),
            (None, None) => return Ok(None),
        };
        report.rank = Some(predictor.reduce.rows);
        (report.picked, report.recall, report.energy_kept) = (Some(picked), Some(recall), Some(energy_kept));
        Ok(Some(predictor))
    }
}

/// The bytes of a model's matrices, without any predictors.
fn model_bytes(original: &Original) -> u64 {
    let weights = &original.weights;
    let mut matrices = vec![&weights.output];
    matrices.extend((!original.is_tied()).then_some(&weights.embedding));
    for layer in &weights.layers {
        let (Down::ByOutput(down) | Down::ByNeuron(down)) = &dense_block(layer).down;
        matrices.extend(layer.projections.iter().chain(&layer.attention_output).chain([down]));
        matrices.extend(input_rows(dense_block(layer)).into_iter().flatten());
    }
    matrices.into_iter().map(Matrix::file_bytes).sum::<usize>() as u64
}
