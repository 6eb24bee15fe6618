//! Norms, biases and gates.

use crate::model::{AttentionSpec, Norm};

/// Adds `bias` to each of the `rows`, which have its length.
pub(crate) fn add_to_each(rows: &mut [f32], bias: &[f32]) {
    for row in rows.chunks_exact_mut(bias.len()) {
        row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
    }
}

/// Takes the RMS norm of each query and key head. `qkv` is `[token][projected_width]`, and `weights` is `[Q or K][head_size]`.
pub(crate) fn normalise_heads(qkv: &mut [f32], weights: &[f32], spec: AttentionSpec, epsilon: f32) {
    let AttentionSpec { heads, kv_heads, head_size, .. } = spec;
    for token in qkv.chunks_exact_mut(spec.projected_width()) {
        for (index, head) in token.chunks_exact_mut(head_size).take(heads + kv_heads).enumerate() {
            normalise(head, Norm::Rms, &weights[if index < heads { 0 } else { head_size }..], epsilon);
        }
    }
}

/// Any biases follow the `weights`.
pub(crate) fn normalise(values: &mut [f32], norm: Norm, weights: &[f32], epsilon: f32) {
    if norm == Norm::Layer {
        let mean = mean_of(values, |value| value) as f32;
        values.iter_mut().for_each(|value| *value -= mean);
    }
    let scale = (mean_of(values, |value| value * value) + f64::from(epsilon)).sqrt().recip() as f32;
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value = *value * scale * weight);
    if norm == Norm::Layer {
        add_to_each(values, &weights[values.len()..]);
    }
}

pub(super) fn sigmoid(value: f32) -> f32 {
    (1.0 + (-value).exp()).recip()
}

/// In f64, where no f32's square overflows: an infinite sum would turn the whole token into zeros.
fn mean_of(values: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    let term = |value: &f32| term(f64::from(*value));
    let (chunks, rest) = values.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += term(value));
    }
    sums.into_iter().chain(rest.iter().map(term)).sum::<f64>() / values.len() as f64
}
