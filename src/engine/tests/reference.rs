//! The forward pass in plain floats, straight from the file. It shares no code with either back end.

use crate::model::{Down, Matrix, Weights};

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn times(matrix: &Matrix, input: &[f32]) -> Vec<f32> {
    (0..matrix.rows).map(|index| dot(&matrix.row(index), input)).collect()
}

fn add(sum: &mut [f32], factor: f32, values: &[f32]) {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

/// The logits after each token of a model like Llama or Mixtral: other families are held to `transformers`. Predictors run if there is a `threshold`.
pub(super) fn logits(weights: &Weights, tokens: &[u32], threshold: Option<f32>) -> Vec<Vec<f32>> {
    run(weights, tokens, threshold, |_| ()).logits
}

pub(super) struct Outcome {
    pub logits: Vec<Vec<f32>>,
    /// For each token, how near a score came to the threshold or to changing the experts, as a share of the scores' RMS.
    pub margins: Vec<f32>,
}

/// What a Q8_0 cache does to a head.
pub(super) fn round_to_bytes(head: &mut [f32]) {
    for group in head.chunks_mut(32) {
        let scale = group.iter().fold(0.0, |most, it| it.abs().max(most)) / 127.0;
        group.iter_mut().for_each(|value| *value = (*value / scale).round() * scale);
    }
}

/// `round` is applied to each head that enters the cache.
pub(super) fn run(weights: &Weights, tokens: &[u32], threshold: Option<f32>, round: fn(&mut [f32])) -> Outcome {
    let config = &weights.config;
    let spec = config.layers[0];
    let (attention, activation) = (spec.attention().unwrap(), spec.ffn.activation().unwrap());
    let size = attention.head_size;
    let normalise = |values: &[f32], norm: &[f32]| -> Vec<f32> {
        let factor = (dot(values, values) / values.len() as f32 + spec.norm.epsilon).sqrt().recip();
        values.iter().zip(norm).map(|(value, weight)| value * weight * factor).collect()
    };
    let rotate = |mut values: Vec<f32>, position: usize| {
        for (pair, frequency) in values.chunks_mut(2).zip(config.rope.frequencies.iter().cycle()) {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (pair[0], pair[1]) = (pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos);
        }
        values
    };

    let mut caches = vec![Vec::new(); config.layers.len()];
    let (mut logits, mut margins) = (Vec::new(), vec![f32::MAX; tokens.len()]);
    for (position, &token) in tokens.iter().enumerate() {
        let mut residual = weights.embedding.row(token as usize);
        for (layer, cache) in weights.layers.iter().zip(&mut caches) {
            let input = normalise(&residual, &layer.vectors.attention_norm);
            let (mut key, mut value) =
                (rotate(times(&layer.projections[1], &input), position), times(&layer.projections[2], &input));
            key.chunks_mut(size).chain(value.chunks_mut(size)).for_each(round);
            cache.push((key, value));
            let mut attended = vec![0.0; attention.query_width()];
            let queries = rotate(times(&layer.projections[0], &input), position);
            for (head, (query, out)) in queries.chunks(size).zip(attended.chunks_mut(size)).enumerate() {
                let start = head / (attention.heads / attention.kv_heads) * size;
                let scores: Vec<_> =
                    cache.iter().map(|(key, _)| dot(query, &key[start..]) / (size as f32).sqrt()).collect();
                for (score, (_, value)) in scores.iter().zip(cache.iter()) {
                    add(out, scores.iter().map(|other| (other - score).exp()).sum::<f32>().recip(), &value[start..]);
                }
            }
            add(&mut residual, 1.0, &times(layer.attention_output.as_ref().unwrap(), &attended));

            let input = normalise(&residual, &layer.vectors.ffn_norm);
            if let Some((moe, routing)) = layer.moe.as_ref().zip(spec.ffn.moe()) {
                let mut ranked: Vec<_> = times(&moe.router, &input).into_iter().zip(moe.experts.iter()).collect();
                ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
                let size = (ranked.iter().map(|it| it.0 * it.0).sum::<f32>() / ranked.len() as f32).sqrt();
                let gap = ranked.get(routing.top_k).map_or(f32::MAX, |next| ranked[routing.top_k - 1].0 - next.0);
                margins[position] = margins[position].min(gap / size);
                let total: f32 = ranked[..routing.top_k].iter().map(|(score, _)| score.exp()).sum();
                for (score, expert) in &ranked[..routing.top_k] {
                    let products =
                        times(&expert.gate, &input).into_iter().zip(times(expert.up.as_ref().unwrap(), &input));
                    let hidden: Vec<_> = products.map(|(gate, up)| activation.output(gate, up)).collect();
                    add(&mut residual, score.exp() / total, &times(&expert.down, &hidden));
                }
                continue;
            }
            let (gates, ups) = (times(&layer.dense().gate, &input), times(layer.dense().up.as_ref().unwrap(), &input));
            let mut hidden: Vec<_> = gates.iter().zip(ups).map(|(&it, up)| activation.output(it, up)).collect();
            if let Some((predictor, threshold)) = layer.dense().predictor.as_ref().zip(threshold) {
                let reduced: Vec<_> = times(&predictor.reduce, &residual).iter().map(|it| it.max(0.0)).collect();
                let scores = times(&predictor.expand, &reduced);
                let size = (dot(&scores, &scores) / scores.len() as f32).sqrt();
                margins[position] =
                    scores.iter().map(|it| (it - threshold).abs() / size).fold(margins[position], f32::min);
                hidden.iter_mut().zip(scores).filter(|(_, score)| *score < threshold).for_each(|(it, _)| *it = 0.0);
            }
            match &layer.dense().down {
                Down::ByOutput(down) => add(&mut residual, 1.0, &times(down, &hidden)),
                Down::ByNeuron(down) => (0..down.rows).for_each(|it| add(&mut residual, hidden[it], &down.row(it))),
            }
        }
        logits.push(times(&weights.output, &normalise(&residual, &weights.output_norm)));
    }
    Outcome { logits, margins }
}
