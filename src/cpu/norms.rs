//! Norms, biases and gates.

use crate::model::{AttentionSpec, HeadNorm, Norm};

/// Adds `bias` to each of the `rows`, which have its length.
pub(crate) fn add_to_each(rows: &mut [f32], bias: &[f32]) {
    for row in rows.chunks_exact_mut(bias.len()) {
        row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
    }
}

pub(crate) fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

/// Takes the RMS norms of attention's heads. `qkv` is `[token][projected_width]`. The `weights` are the queries' and then the keys'.
pub(crate) fn normalise_heads(qkv: &mut [f32], weights: &[f32], spec: AttentionSpec, epsilon: f32) {
    let (query_size, key_size) = match spec.head_norm {
        HeadNorm::AcrossHeads => (spec.query_width(), spec.kv_width()),
        _ => (spec.head_size, spec.head_size),
    };
    for token in qkv.chunks_exact_mut(spec.projected_width()) {
        let (queries, appended) = token[..spec.qkv_width()].split_at_mut(spec.query_width());
        let (keys, values) = appended.split_at_mut(appended.len() / 2);
        for query in queries.chunks_exact_mut(query_size) {
            normalise(query, Norm::Rms, weights, epsilon);
        }
        for key in keys.chunks_exact_mut(key_size) {
            normalise(key, Norm::Rms, &weights[query_size..], epsilon);
        }
        if spec.head_norm == HeadNorm::WithValues {
            for value in values.chunks_exact_mut(key_size) {
                normalise_unweighted(value, epsilon);
            }
        }
    }
}

/// An RMS norm with no weights.
pub(crate) fn normalise_unweighted(values: &mut [f32], epsilon: f32) {
    let scale = inverse_rms(values, epsilon);
    for value in values {
        *value *= scale;
    }
}

fn inverse_rms(values: &[f32], epsilon: f32) -> f32 {
    (mean_of(values, |value| value * value) + f64::from(epsilon)).sqrt().recip() as f32
}

/// Any biases follow the `weights`.
pub(crate) fn normalise(values: &mut [f32], norm: Norm, weights: &[f32], epsilon: f32) {
    if norm == Norm::Layer {
        let mean = mean_of(values, |value| value) as f32;
        values.iter_mut().for_each(|value| *value -= mean);
    }
    let scale = inverse_rms(values, epsilon);
    values.iter_mut().zip(weights).for_each(|(value, weight)| *value = *value * scale * weight);
    if norm == Norm::Layer {
        add_to_each(values, &weights[values.len()..]);
    }
}

/// Replaces each value x with `cap tanh(x / cap)`. An infinity becomes NaN, so that it is still noticed.
pub(crate) fn cap_softly(values: &mut [f32], cap: f32) {
    for value in values {
        *value = if value.is_finite() { cap * (2.0 * sigmoid(2.0 * *value / cap) - 1.0) } else { f32::NAN };
    }
}

pub(super) fn softplus(value: f32) -> f32 {
    value.max(0.0) + (-value.abs()).exp().ln_1p()
}

pub(crate) fn sigmoid(value: f32) -> f32 {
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
