use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::start::Start;
use super::*;
use crate::format::block::{dequantise, quantise};

const WIDTH: usize = 128;
const NEURONS: usize = 256;
const TOKENS: usize = 2048;

/// Each value has a variance of 1.
fn noise(rows: usize, columns: usize, seed: u64) -> Mat<f32> {
    let mut random = Pcg64::seed_from_u64(seed);
    Mat::from_fn(rows, columns, |_, _| (0..3).map(|_| random.random_range(-1.0..1.0_f32)).sum())
}

fn flat(matrix: &Mat<f32>) -> Vec<f32> {
    (0..matrix.ncols()).flat_map(|column| matrix.col_as_slice(column)).copied().collect()
}

fn decoded(rows: &[u8], inputs: usize) -> Mat<f32> {
    let mut values = vec![0.0; rows.len() / FORMAT.block_bytes() * GROUP];
    dequantise(FORMAT, rows, &mut values);
    MatRef::from_column_major_slice(&values, inputs, values.len() / inputs).to_owned()
}

/// A layer whose inputs vary in a few directions around `constant`, and whose biases keep most neurons off.
struct Layer {
    directions: usize,
    constant: f32,
}

impl Layer {
    fn gates(&self) -> Gates {
        Gates { weights: noise(WIDTH, NEURONS, 1), offsets: vec![-12.0; NEURONS], centred: false }
    }

    /// Inputs of unequal sizes, and their activations.
    fn record(&self, seed: u64) -> (Mat<f32>, Mat<f32>) {
        let varying = noise(WIDTH, self.directions, 2) * noise(self.directions, TOKENS, seed);
        let (constant, jitter) = (noise(WIDTH, 1, 3), noise(WIDTH, TOKENS, seed + 100));
        let inputs = Mat::from_fn(WIDTH, TOKENS, |row, token| {
            let varying = varying[(row, token)] / (self.directions as f32).sqrt();
            (varying + self.constant * constant[(row, 0)] + 0.05 * jitter[(row, token)]) * (30 + token % 20) as f32
        });
        let Gates { weights, offsets, .. } = self.gates();
        let products = weights.transpose() * &inputs;
        let sizes: Vec<_> = inputs.col_iter().map(|input| input.norm_l2() / (WIDTH as f32).sqrt()).collect();
        let activation = |neuron, token| (products[(neuron, token)] / sizes[token] + offsets[neuron]).max(0.0);
        let activations = Mat::from_fn(NEURONS, TOKENS, activation);
        (inputs, activations)
    }

    fn fit(&self, allowance: &mut Allowance) -> Classifier {
        let (inputs, activations) = self.record(4);
        allowance.fit(self.gates(), &flat(&inputs), &flat(&activations)).unwrap()
    }

    /// Runs the stored rows on new tokens. Returns the picks for each firing, and the share of the energy kept.
    fn try_out(&self, classifier: &Classifier) -> (f32, f32) {
        let (inputs, activations) = self.record(5);
        let hidden = hidden(decoded(&classifier.reduce, WIDTH).as_ref(), inputs.as_ref());
        let scores = flat(&(decoded(&classifier.expand, classifier.rank).transpose() * hidden));
        let activations = flat(&activations);
        let picked = || activations.iter().zip(&scores).filter(|(_, score)| **score >= 0.0).map(|(value, _)| value);
        let fired = activations.iter().filter(|&&value| value > 0.0).count();
        let kept = picked().map(|value| value * value).sum::<f32>() / samples::energy(&activations);
        (picked().count() as f32 / fired as f32, kept)
    }
}

fn allowance_for_rank(rank: usize, layers: usize) -> Allowance {
    Allowance::new(10 * (layers * FORMAT.file_bytes(rank * (WIDTH + NEURONS))) as u64, layers)
}

#[test]
fn the_least_rank_is_chosen_that_keeps_the_energy_of_new_tokens() {
    for (directions, rank) in [(20, 32), (56, 64)] {
        let layer = Layer { directions, constant: 1.0 };
        let classifier = layer.fit(&mut allowance_for_rank(128, 1));
        let (picks, kept) = layer.try_out(&classifier);
        assert_eq!(classifier.rank, rank);
        assert!(picks < 1.5 && kept > 0.997, "{picks} {kept}");
        assert!((classifier.scores.energy_kept - RECALL).abs() < 5e-4, "{:?}", classifier.scores);
    }
}

#[test]
fn a_hard_layer_gets_what_an_easy_one_left_and_no_more() {
    let mut allowance = allowance_for_rank(64, 3);
    let ranks = [20, 400, 400].map(|directions| Layer { directions, constant: 1.0 }.fit(&mut allowance).rank);
    assert_eq!(ranks, [32, 96, 64]);
}

#[test]
fn a_layer_that_cannot_be_predicted_costs_picks_and_not_energy() {
    for layer in [Layer { directions: 400, constant: 1.0 }, Layer { directions: 20, constant: 0.0 }] {
        let (picks, kept) = layer.try_out(&layer.fit(&mut allowance_for_rank(32, 1)));
        assert!(picks > 2.0 && kept > 0.997, "{picks} {kept}");
    }
}

#[test]
fn a_fit_repeats() {
    let [first, second] = [(); 2].map(|()| Layer { directions: 20, constant: 1.0 }.fit(&mut allowance_for_rank(32, 1)));
    assert!(first.reduce == second.reduce && first.expand == second.expand);
}

#[test]
fn poor_recordings_give_a_classifier_or_an_error() {
    let fit = |tokens: usize, input: f32| {
        let gates = Layer { directions: 1, constant: 0.0 }.gates();
        allowance_for_rank(64, 1).fit(gates, &vec![input; tokens * WIDTH], &vec![0.0; tokens * NEURONS])
    };
    for input in [0.0, 1.0] {
        assert_eq!(fit(8, input).unwrap().scores.energy_kept, 1.0);
    }
    assert!(matches!(fit(7, 1.0), Err(Error::InvalidInput(_))));
    assert!(matches!(fit(8, f32::NAN), Err(Error::NotFinite)));
}

#[test]
fn gradients_are_those_of_the_weighted_cross_entropy() {
    let inputs = noise(6, 4, 1);
    let activations: Vec<_> = flat(&noise(5, 4, 2)).iter().map(|value| value.max(0.0)).collect();
    let activations: Vec<_> = activations.chunks(5).collect();
    let start = || Start { reduce: noise(6, 3, 3) * Scale(0.3), unmix: noise(3, 3, 4), weights: noise(3, 5, 5) };
    let loss = |start: &Start| {
        let net = start.net();
        let logits = flat(&(net.expand.transpose() * hidden(net.reduce.as_ref(), inputs.as_ref())));
        let terms = logits.chunks(5).zip(&activations).flat_map(|(logits, activations)| {
            let cost = train::miss_costs(activations);
            logits.iter().zip(*activations).map(move |(&logit, &value)| {
                if value == 0.0 { logit.exp().ln_1p() } else { cost(value) * (-logit).exp().ln_1p() }
            })
        });
        terms.map(f64::from).sum::<f64>()
    };
    for (which, gradients) in train::gradients(&start(), inputs.as_ref(), &activations).iter().enumerate() {
        for at in [(0, 0), (1, 2), (2, 1)] {
            let [above, below] = [1e-3, -1e-3].map(|step| {
                let mut moved = start();
                [&mut moved.reduce, &mut moved.weights][which][at] += step;
                loss(&moved)
            });
            let slope = ((above - below) / 2e-3) as f32;
            assert!((slope - gradients[at]).abs() < 0.02, "{slope} {}", gradients[at]);
        }
    }
}

#[test]
fn rounding_with_feedback_beats_plain_rounding_on_lifted_inputs() {
    let (weights, inputs) = (noise(96, 40, 1), noise(96, 500, 2) + Mat::full(96, 500, 3.0));
    let rounded = Rounded::new(weights.as_ref(), moment_factor(inputs.as_ref(), 1e-4).unwrap().as_ref(), 0.25);
    assert!((decoded(&rounded.rows, 96) * Scale(4.0) - &rounded.values).norm_max() < 1e-5);
    let mut plain = vec![0; rounded.rows.len()];
    quantise(FORMAT, &flat(&weights), &mut plain);
    let error = |values: &Mat<f32>| ((values - &weights).transpose() * &inputs).norm_l2();
    assert!(error(&rounded.values) < 0.5 * error(&decoded(&plain, 96)));
}
