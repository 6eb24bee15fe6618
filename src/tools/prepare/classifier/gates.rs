//! A layer's gates as a function of what its classifier reads.

use faer::Mat;

use super::samples::Samples;
use crate::model::{Description, LayerWeights};

/// Neuron `i` can fire only if `weights[.., i] · input / size(input) + offsets[i]` is positive.
pub(crate) struct Gates {
    /// `width × neurons`, with the norm folded in.
    pub(super) weights: Mat<f32>,
    pub(super) offsets: Vec<f32>,
    /// Whether an input's size is its standard deviation, or else its root mean square.
    pub(super) centred: bool,
}

impl Gates {
    pub(crate) fn of(layer: &LayerWeights, description: &Description) -> Self {
        let Description { width, neurons, .. } = *description;
        let mut norm = vec![0.0; width];
        layer.ffn_norm.read_row(0, &mut norm);
        let mut weights = Mat::zeros(width, neurons);
        for neuron in 0..neurons {
            let row = weights.col_as_slice_mut(neuron);
            layer.gate.read_row(neuron, row);
            row.iter_mut().zip(&norm).for_each(|(weight, scale)| *weight *= scale);
        }
        Self { weights, offsets: vec![0.0; neurons], centred: false }
    }

    /// `width × neurons`, over whitened inputs. A classifier has no bias, so the offsets ride on the steady direction.
    pub(super) fn whitened(self, samples: &Samples) -> Mat<f32> {
        let mut whitened = samples.factor.transpose() * self.weights;
        for (neuron, offset) in self.offsets.into_iter().enumerate() {
            let weights = whitened.col_as_slice_mut(neuron).iter_mut();
            weights.zip(samples.steady.iter()).for_each(|(weight, steady)| *weight += offset * steady);
        }
        whitened
    }
}
