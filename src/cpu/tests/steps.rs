use std::time::Duration;

use half::f16;
use rand::SeedableRng;
use rand_pcg::Pcg64;

use crate::cpu::testing::{Matrix, assert_close, dot, random_values};
use crate::cpu::{
    Activations, Attention, FeedForward, LayerCache, Places, Pool, Rotations, Rows, TreeMask, Units, Write, multiply,
    multiply_listed,
};
use crate::format::block::Format;
use crate::model::{Activation, AttentionSpec, CacheType, Norm, NormSpec, RopeSpec, RotationLayout};

const WIDTH: usize = 256;

fn attention(heads: usize, kv_heads: usize, head_size: usize) -> AttentionSpec {
    AttentionSpec::new(heads, kv_heads, head_size)
}

/// Quantised weights meet activations that are rounded to one part in 254.
fn tolerance(format: Format) -> f32 {
    if format.is_quantised() { 0.015 } else { 1e-5 }
}

fn random_input(tokens: usize, rng: &mut Pcg64) -> (Vec<f32>, Activations) {
    let (values, mut input) = (random_values(tokens * WIDTH, rng), Activations::new(tokens, WIDTH));
    input.set(&values, WIDTH, WIDTH);
    (values, input)
}

#[test]
fn the_norm_scales_each_token_and_survives_huge_values() {
    let mut input = Activations::new(3, 2);
    input.set_normalised(
        &[3.0, -3.0, 3e30, 3e30, 0.0, 0.0],
        2,
        &[1.0, 2.0],
        NormSpec { kind: Norm::Rms, epsilon: 7.0 },
    );
    let found: Vec<f32> = (0..input.tokens()).flat_map(|token| input.view().floats(token)[..2].to_vec()).collect();
    assert_close(&found, &[0.75, -1.5, 1.0, 2.0, 0.0, 0.0], 1e-6, "norm");
}

#[test]
fn stacked_matrices_give_the_same_bits_for_any_batch_and_threads() {
    let (rng, pools) = (&mut Pcg64::seed_from_u64(1), [1, 3].map(|threads| Pool::new(threads).unwrap()));
    for format in Format::ALL {
        let matrices = [37, 0, 70].map(|rows| Matrix::random(format, rows, WIDTH, rng));
        let (rows, (values, mut input)) = (matrices.each_ref().map(Matrix::rows), random_input(67, rng));
        let mut batch = vec![1.0; 67 * 110];
        multiply(&pools[1], &rows, &input, &mut batch, 110, Write::Add);
        for (token, found) in values.chunks(WIDTH).zip(batch.chunks(110)) {
            let products = matrices.iter().flat_map(|matrix| matrix.times(token)).chain([0.0; 3]);
            assert_close(
                found,
                &products.map(|value| value + 1.0).collect::<Vec<_>>(),
                tolerance(format),
                &format.to_string(),
            );
            let mut alone = [f32::NAN; 107];
            input.set(token, WIDTH, WIDTH);
            multiply(&pools[0], &rows, &input, &mut alone, 107, Write::Store);
            assert_eq!(alone.map(|value| value + 1.0), found[..107], "{format}");
        }
    }
}

#[test]
fn listed_rows_give_the_same_bits_as_the_whole_matrix() {
    let (rng, pool) = (&mut Pcg64::seed_from_u64(7), Pool::new(3).unwrap());
    for format in Format::ALL {
        let (matrix, (_, input), mut all) = (Matrix::random(format, 50, WIDTH, rng), random_input(1, rng), [0.0; 50]);
        multiply(&pool, &[matrix.rows()], &input, &mut all, 50, Write::Store);
        for count in [0, 1, 131] {
            let picked: Vec<u32> = (0..count).map(|index| index * 7 % 50).collect();
            let mut found = vec![f32::NAN; picked.len()];
            multiply_listed(&pool, matrix.rows(), &picked, &input, &mut found);
            assert_eq!(found, picked.iter().map(|&row| all[row as usize]).collect::<Vec<_>>(), "{format}");
        }
    }
}

struct Layer([Matrix; 3]);

impl Layer {
    fn random(format: Format, neurons: usize, by_neuron: bool, rng: &mut Pcg64) -> Self {
        let down = if by_neuron { (neurons, WIDTH) } else { (WIDTH, neurons) };
        Self(
            [(neurons, WIDTH), (neurons, WIDTH), down]
                .map(|(rows, columns)| Matrix::random(format, rows, columns, rng)),
        )
    }

    fn units(&self, activation: Activation) -> Units<'_> {
        let [gate, up, down] = self.0.each_ref().map(Matrix::rows);
        Units { gate, gate_bias: None, activation, up: Some(up), down, up_bias: None, down_bias: None }
    }

    fn hidden(&self, activation: Activation, token: &[f32]) -> Vec<f32> {
        self.0[0]
            .times(token)
            .into_iter()
            .zip(self.0[1].times(token))
            .map(|(gate, up)| activation.output(gate, up))
            .collect()
    }

    /// One plus the output of the `selected` neurons, for `down` by neuron.
    fn output(&self, activation: Activation, token: &[f32], selected: impl Fn(usize) -> bool) -> Vec<f32> {
        let mut out = vec![1.0; WIDTH];
        for (neuron, value) in
            self.hidden(activation, token).into_iter().enumerate().filter(|&(neuron, _)| selected(neuron))
        {
            out.iter_mut().zip(&self.0[2].weights[neuron]).for_each(|(out, weight)| *out += value * weight);
        }
        out
    }
}

#[test]
fn runs_of_neurons_add_up() {
    let (rng, pool) = (&mut Pcg64::seed_from_u64(2), Pool::new(3).unwrap());
    let mut scratch = FeedForward::new(WIDTH, 1024, 66, 3);
    for (format, tokens) in Format::ALL.into_iter().flat_map(|format| [(format, 66), (format, 1)]) {
        let layers = [1, 3].map(|blocks| Layer::random(format, blocks * format.cut_columns(), false, rng));
        let ((values, input), mut out) = (random_input(tokens, rng), vec![1.0; tokens * WIDTH]);
        scratch.runs(&pool, &layers.each_ref().map(|layer| layer.units(Activation::Silu)), &input, &mut out);
        scratch.runs(&pool, &[], &input, &mut out);
        for (token, found) in values.chunks(WIDTH).zip(out.chunks(WIDTH)) {
            let [first, second] =
                layers.each_ref().map(|layer| layer.0[2].times(&layer.hidden(Activation::Silu, token)));
            let expected: Vec<f32> = first.iter().zip(second).map(|(first, second)| 1.0 + first + second).collect();
            assert_close(found, &expected, tolerance(format), &format.to_string());
        }
    }
}

#[test]
fn gates_and_ups_that_alternate_give_the_same_bits() {
    let (rng, pool) = (&mut Pcg64::seed_from_u64(8), Pool::new(3).unwrap());
    let (layer, (_, input)) = (Layer::random(Format::F16, 75, false, rng), random_input(1, rng));
    let apart @ Units { gate, up: Some(up), down, .. } = layer.units(Activation::Silu) else { unreachable!() };
    let bytes: Vec<u8> = (0..75).flat_map(|neuron| [gate.row(neuron), up.row(neuron)].concat()).collect();
    let [gate, up] =
        [0, gate.row_bytes()].map(|start| Rows { bytes: &bytes[start..], stride: 2 * gate.row_bytes(), ..gate });
    assert!(gate.interleaved(up).is_some() && apart.gate.interleaved(apart.up.unwrap()).is_none());

    let mut scratch = FeedForward::new(WIDTH, 1024, 1, 3);
    let [found, expected] = [Units { gate, up: Some(up), down, ..apart }, apart].map(|units| {
        let mut out = [0.0; WIDTH];
        scratch.runs(&pool, &[units], &input, &mut out);
        out
    });
    assert_eq!(found, expected);
}

#[test]
fn selected_neurons_add_up_one_token_at_a_time_or_together() {
    let (rng, pool) = (&mut Pcg64::seed_from_u64(3), Pool::new(3).unwrap());
    let selected = |token: usize, neuron: usize| neuron % 7 < 2 * token;
    for (format, activation) in Format::ALL.into_iter().flat_map(|f| Activation::ALL.map(|it| (f, it))) {
        let (layer, case) = (Layer::random(format, 131, true, rng), format!("{format}, {activation:?}"));
        let mut scratch = FeedForward::new(WIDTH, 1024, 5, 3);
        let ((values, mut input), mut batch) = (random_input(5, rng), vec![1.0; 5 * WIDTH]);
        scratch.neurons_batched(&pool, layer.units(activation), Some(&selected), &input, &mut batch);
        for (index, (token, batched)) in values.chunks(WIDTH).zip(batch.chunks(WIDTH)).enumerate() {
            assert_close(
                batched,
                &layer.output(activation, token, |neuron| selected(index, neuron)),
                tolerance(format),
                &case,
            );

            let picked: Vec<u32> = (0..131).rev().filter(|&neuron| selected(index, neuron as usize)).collect();
            let (mut alone, mut gates) = ([1.0; WIDTH], [0.0; 131]);
            input.set(token, WIDTH, WIDTH);
            let fired = scratch.neurons(&pool, layer.units(activation), &picked, &input, &mut alone);
            assert_close(&alone, batched, 1e-5, &case);
            multiply(&pool, &[layer.units(activation).gate], &input, &mut gates, 131, Write::Store);
            let is_run = |&&neuron: &&u32| !activation.is_relu() || gates[neuron as usize] > 0.0;
            assert_eq!(fired, picked.iter().filter(is_run).count());
        }
    }
}

#[test]
fn picked_neurons_give_the_same_bits_whoever_runs_them() {
    let (rng, pool) = (&mut Pcg64::seed_from_u64(4), Pool::new(3).unwrap());
    let (layer, (_, input)) = (Layer::random(Format::Q4_0, 2000, true, rng), random_input(1, rng));
    let mut scratch = FeedForward::new(WIDTH, 1024, 1, 3);
    // The longest list has more batches than can be stolen.
    for count in [5, 300, 2000] {
        let picked: Vec<u32> = (0..count).collect();
        let mut run = |delay| {
            // Workers that have gone to sleep start late, and so have their shares stolen.
            std::thread::sleep(Duration::from_micros(delay));
            let mut out = [0.0; WIDTH];
            (scratch.neurons(&pool, layer.units(Activation::Relu), &picked, &input, &mut out), out)
        };
        // With the workers taken, nothing is stolen.
        let alone = pool.team().map(|_team| run(0)).unwrap();
        for delay in [0, 0, 50, 50_000] {
            assert_eq!(run(delay), alone);
        }
    }
}

#[test]
fn a_nan_fires_a_relu_neuron() {
    let (layer, pool) = (Layer::random(Format::Q4_0, 4, true, &mut Pcg64::seed_from_u64(5)), Pool::new(1).unwrap());
    let (mut input, mut values, mut out) = (Activations::new(1, WIDTH), [1.0; WIDTH], [0.0; WIDTH]);
    values[9] = f32::NAN;
    input.set(&values, WIDTH, WIDTH);
    let mut scratch = FeedForward::new(WIDTH, 1024, 1, 1);
    assert_eq!(scratch.neurons(&pool, layer.units(Activation::Relu), &[0, 2], &input, &mut out), 2);
    assert!(out.iter().all(|value| value.is_nan()));
}

/// A key or a value as the cache holds it.
fn cached(cache_type: CacheType, head: &[f32]) -> Vec<f32> {
    let half = |value: f32| f16::from_f32(value).to_f32();
    let quantised = |group: &[f32]| -> Vec<f32> {
        let scale = group.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
        group.iter().map(|value| (value * scale.recip()).round() * half(scale)).collect()
    };
    match cache_type {
        CacheType::F16 => head.iter().copied().map(half).collect(),
        CacheType::Q8_0 => head.chunks(32).flat_map(quantised).collect(),
    }
}

/// Attention of every token over those up to it.
fn plain_attention(model: &AttentionSpec, cache_type: CacheType, qkv: &[f32], rotations: &[[f32; 2]]) -> Vec<f32> {
    let (size, pitch) = (model.head_size, model.query_width() + 2 * model.kv_width());
    let head = |token: usize, index: usize| qkv[token * pitch + index * size..][..size].to_vec();
    let rotated = |token: usize, index| -> Vec<f32> {
        let turn =
            |(pair, [cos, sin]): (&[f32], &[f32; 2])| [pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos];
        head(token, index).chunks(2).zip(&rotations[token * size / 2..]).flat_map(turn).collect()
    };
    let rounded = |head: Vec<f32>| cached(cache_type, &head);
    let mut out = Vec::new();
    for (token, index) in (0..qkv.len() / pitch).flat_map(|token| (0..model.heads).map(move |index| (token, index))) {
        let (query, key_head) = (rotated(token, index), model.heads + index / (model.heads / model.kv_heads));
        let weight = |past| (f64::from(dot(&query, &rounded(rotated(past, key_head)))) / (size as f64).sqrt()).exp();
        let (mut sums, mut total) = (vec![0.0; size], 0.0);
        for past in 0..=token {
            let (weight, value) = (weight(past), rounded(head(past, key_head + model.kv_heads)));
            sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * f64::from(value));
            total += weight;
        }
        out.extend(sums.iter().map(|sum| (sum / total) as f32));
    }
    out
}

#[test]
fn attention_is_causal_across_pages_batches_and_rewinds() {
    const TOKENS: usize = 133;
    let (rng, pool) = (&mut Pcg64::seed_from_u64(6), Pool::new(3).unwrap());
    let shapes = [(6, 2, 64), (4, 4, 8), (7, 1, 96), (4, 2, 40), (1, 1, 256)];
    for ((heads, kv_heads, size), cache_type) in
        shapes.into_iter().flat_map(|it| [(it, CacheType::F16), (it, CacheType::Q8_0)])
    {
        let model = attention(heads, kv_heads, size);
        let rope = RopeSpec::new((0..size / 2).map(|pair| 0.7f32.powi(pair as i32)).collect());
        let (width, pitch) = (model.query_width(), model.query_width() + 2 * model.kv_width());
        let qkv: Vec<f32> = random_values(TOKENS * pitch, rng).iter().map(|value| 3.0 * value).collect();
        let mut rotations = vec![[0.0; 2]; TOKENS * size / 2];
        rotations.chunks_mut(size / 2).enumerate().for_each(|(position, out)| rope.rotations(position, false, out));

        // What a rewind leaves in the cache must not matter.
        let (mut cache, mut out) = (LayerCache::new(model, 4, cache_type), vec![0.0; TOKENS * width]);
        rotating(model, &rotations).run(
            &pool,
            &mut cache,
            plain(&[3, 0, 2], 0),
            &mut vec![f32::NAN; TOKENS * pitch],
            &mut out,
        );
        assert!(out.iter().all(|value| value.is_nan()));
        for tokens in [0..1, 1..63, 63..64, 64..65, 65..132, 132..TOKENS] {
            let (batch, rotations) =
                (&mut qkv[tokens.start * pitch..tokens.end * pitch].to_vec(), &rotations[tokens.start * size / 2..]);
            rotating(model, rotations).run(
                &pool,
                &mut cache,
                plain(&[3, 0, 2], tokens.start),
                batch,
                &mut out[tokens.start * width..],
            );
        }
        let expected = plain_attention(&model, cache_type, &qkv, &rotations);
        assert_close(&out, &expected, 1e-5, &format!("{heads} heads of {size} in {cache_type}"));
    }
}

#[test]
fn one_nan_in_a_key_or_a_value_reaches_the_output() {
    let (model, pool) = (attention(1, 1, 40), Pool::new(1).unwrap());
    for cache_type in [CacheType::F16, CacheType::Q8_0] {
        for damaged in [40 + 35, 80 + 35] {
            let (mut qkv, mut out) = ([1.0; 120], [0.0; 40]);
            qkv[damaged] = f32::NAN;
            rotating(model, &[[1.0, 0.0]; 20]).run(
                &pool,
                &mut LayerCache::new(model, 1, cache_type),
                plain(&[0], 0),
                &mut qkv,
                &mut out,
            );
            assert!(out[35].is_nan(), "{cache_type}");
        }
    }
}

fn rotating(spec: AttentionSpec, rows: &[[f32; 2]]) -> Attention<'_> {
    let layout = RotationLayout { pitch: spec.head_size / 2, first_pair: 0, has_query_factor: false };
    Attention { spec, rotations: Some(Rotations { layout, rows }), sinks: None }
}

fn plain(page_table: &[u32], first: usize) -> Places<'_> {
    Places { page_table, first, mask: &|_| TreeMask::NONE, visible: None }
}
