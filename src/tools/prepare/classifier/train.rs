//! Binary cross-entropy against the recorded firings, by Adam.

use faer::{Mat, MatRef};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;
use rayon::prelude::*;

use super::samples::{Samples, energy};
use super::start::Start;
use super::{Net, hidden};

const EPOCHS: usize = 2;
const BATCH: usize = 256;
/// How far a first step moves a hidden unit, and a logit. The rates fall to zero in a straight line.
const REDUCE_RATE: f32 = 0.007;
const EXPAND_RATE: f32 = 0.14;
/// What a miss costs beyond a needless pick, for each typical activation in its size, and the most that it can.
const MISS_COST: f32 = 4.0;
const MOST_MISS_COST: f32 = 32.0;

pub(super) fn train(mut start: Start, samples: &Samples) -> Net {
    let tokens = &samples.fitting;
    let (width, count) = tokens.inputs.shape();
    let mut optimisers = [Adam::new(&start.reduce, REDUCE_RATE), Adam::new(&start.weights, EXPAND_RATE)];
    let (mut random, mut order) = (Pcg64::seed_from_u64(0), (0..count).collect::<Vec<_>>());
    let (mut step, steps) = (0, EPOCHS * count.div_ceil(BATCH));
    for _ in 0..EPOCHS {
        order.shuffle(&mut random);
        for batch in order.chunks(BATCH) {
            let inputs = Mat::from_fn(width, batch.len(), |row, at| tokens.inputs[(row, batch[at])]);
            let activations: Vec<_> = batch.iter().map(|&token| tokens.activations[token]).collect();
            let [for_reduce, for_weights] = gradients(&start, inputs.as_ref(), &activations);
            optimisers[0].step(&mut start.reduce, &for_reduce, step, steps);
            optimisers[1].step(&mut start.weights, &for_weights, step, steps);
            step += 1;
        }
    }
    start.net()
}

/// Of the summed loss, for `reduce` and `weights`.
pub(super) fn gradients(start: &Start, inputs: MatRef<f32>, activations: &[&[f32]]) -> [Mat<f32>; 2] {
    let hidden = hidden(start.reduce.as_ref(), inputs);
    let unmixed = start.unmix.transpose() * &hidden;
    let mut errors = start.weights.transpose() * &unmixed;
    columns(&mut errors).into_par_iter().zip(activations).for_each(|(logits, activations)| {
        let cost = miss_costs(activations);
        for (logit, &activation) in logits.iter_mut().zip(*activations) {
            // Clamped, since subnormal numbers would slow the products down.
            let firing = 1.0 / (1.0 + (-logit.clamp(-20.0, 20.0)).exp());
            *logit = if activation == 0.0 { firing } else { (firing - 1.0) * cost(activation) };
        }
    });
    let back = &start.unmix * (&start.weights * &errors);
    let back =
        Mat::from_fn(
            back.nrows(),
            back.ncols(),
            |unit, token| {
                if hidden[(unit, token)] > 0.0 { back[(unit, token)] } else { 0.0 }
            },
        );
    [inputs * back.transpose(), unmixed * errors.transpose()]
}

/// The weight in the loss of a neuron that fires, among one token's `activations`.
pub(super) fn miss_costs(activations: &[f32]) -> impl Fn(f32) -> f32 + use<> {
    let fired = activations.iter().filter(|&&activation| activation != 0.0).count();
    let per_size = MISS_COST * (fired as f32 / energy(activations)).sqrt();
    move |activation| 1.0 + (per_size * activation.abs()).min(MOST_MISS_COST)
}

fn columns(matrix: &mut Mat<f32>) -> Vec<&mut [f32]> {
    let contiguous = matrix.col_iter_mut().map(|column| column.try_as_col_major_mut().expect("`Mat` is column-major"));
    contiguous.map(|column| column.as_slice_mut()).collect()
}

struct Adam {
    rate: f32,
    /// For each weight, running means of its gradient and of the square.
    means: Vec<[f32; 2]>,
}

impl Adam {
    const DECAYS: [f32; 2] = [0.9, 0.999];

    fn new(weights: &Mat<f32>, rate: f32) -> Self {
        // The steps of an output's weights add up like a random walk.
        Self { rate: rate / (weights.nrows() as f32).sqrt(), means: vec![[0.0; 2]; weights.nrows() * weights.ncols()] }
    }

    fn step(&mut self, weights: &mut Mat<f32>, gradients: &Mat<f32>, step: usize, steps: usize) {
        let [first, second] = Self::DECAYS.map(|decay| 1.0 - decay.powi(step as i32 + 1));
        let rate = self.rate * (1.0 - step as f32 / steps as f32) * second.sqrt() / first;
        let means = self.means.par_chunks_mut(weights.nrows());
        columns(weights).into_par_iter().zip(means).enumerate().for_each(|(column, (weights, means))| {
            for ((weight, [mean, square]), gradient) in
                weights.iter_mut().zip(means).zip(gradients.col_as_slice(column))
            {
                *mean += (1.0 - Self::DECAYS[0]) * (gradient - *mean);
                *square += (1.0 - Self::DECAYS[1]) * (gradient * gradient - *square);
                *weight -= rate * *mean / (square.sqrt() + 1e-6);
            }
        });
    }
}
