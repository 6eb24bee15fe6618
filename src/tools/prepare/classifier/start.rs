//! The closed-form classifier: the gates, projected on the directions in which they vary most.
//!
//! That is linear, but the classifier has a ReLU in the middle and no bias. So each hidden unit also gets a multiple of
//! the steady direction, which lifts it clear of zero, and `expand` takes that off again.

use std::f64::consts::PI;

use faer::linalg::matmul::matmul;
use faer::{Accum, Col, Mat, Scale, get_global_parallelism};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::Net;
use super::samples::Samples;

/// How far hidden units are lifted, in standard deviations. More would drown them in rounding errors.
const LIFT: f32 = 3.0;
/// Of orthogonal iteration, which unlike a full eigendecomposition is nearly all matrix products.
const ITERATIONS: usize = 8;
/// Neurons that are copied at a time.
const BATCH: usize = 1024;
/// The logistic function of this times `x` is close to the normal distribution's at `x`.
const LOGIT_SLOPE: f32 = 1.7;
/// About what rounding adds to a score's error, as a share of the gate's spread.
const ROUNDING_ERROR: f32 = 0.05;

pub(super) struct Directions {
    /// `width × rank`, orthonormal: the steady direction, then the others by falling use.
    basis: Mat<f32>,
    /// The size of each direction among the hidden units.
    gains: Vec<f32>,
    /// `rank × neurons`: the gates in that basis.
    gates: Mat<f32>,
    /// Of each gate, apart from the steady direction.
    variances: Vec<f32>,
    steady_length: f32,
}

/// A net whose `expand` is `unmix · weights`. Training steps on `weights`, whose inputs are uncorrelated.
pub(super) struct Start {
    pub reduce: Mat<f32>,
    /// `rank × rank`
    pub unmix: Mat<f32>,
    pub weights: Mat<f32>,
}

impl Start {
    pub(super) fn net(&self) -> Net {
        Net { reduce: self.reduce.clone(), expand: &self.unmix * &self.weights }
    }
}

impl Directions {
    /// `gates` is `width × neurons`, over whitened inputs.
    pub(super) fn new(gates: Mat<f32>, samples: &Samples, rank: usize) -> Self {
        let ((width, neurons), steady_length) = (gates.shape(), samples.steady.norm_l2());
        let steady: Col<f32> = &samples.steady * Scale(steady_length.recip());

        // Only a gate's sign counts, so all are given the same length.
        let (mut moments, mut variances) = (Mat::zeros(width, width), Vec::with_capacity(neurons));
        for first in (0..neurons).step_by(BATCH) {
            let batch = gates.subcols(first, BATCH.min(neurons - first));
            let mut varying = batch - steady.as_mat() * (steady.as_mat().transpose() * batch);
            for mut gate in varying.col_iter_mut() {
                let variance = gate.squared_norm_l2();
                gate *= Scale(variance.max(f32::MIN_POSITIVE).sqrt().recip());
                variances.push(variance);
            }
            matmul(&mut moments, Accum::Add, &varying, varying.transpose(), 1.0, get_global_parallelism());
        }

        let mut random = Pcg64::seed_from_u64(0);
        let mut basis = Mat::from_fn(width, rank, |_, _| random.random_range(-1.0..1.0_f32));
        let mut gains = Vec::new();
        for _ in 0..ITERATIONS {
            let mut image = &moments * &basis;
            // The root of the singular value: `reduce` and `expand` then share the range that rounding must cover.
            gains = image.col_iter().map(|column| column.norm_l2().powf(0.25).max(1e-2)).collect();
            image.col_mut(0).copy_from(&steady);
            basis = image.qr().compute_thin_Q();
        }
        // QR may have turned it round.
        basis.col_mut(0).copy_from(&steady);
        Self { gates: basis.transpose() * gates, basis, gains, variances, steady_length }
    }

    pub(super) fn start(&self, rank: usize) -> Start {
        let mut gains = self.gains[..rank].to_vec();
        let spread = (gains[1..].iter().map(|gain| gain * gain).sum::<f32>() / rank as f32).sqrt();
        gains.iter_mut().for_each(|gain| *gain /= spread);
        gains[0] = LIFT * (rank as f32).sqrt() * self.steady_length;

        // A cosine transform gives every unit an equal part of the first direction, and about the same variance.
        let cosines = Mat::from_fn(rank, rank, |unit, direction| {
            let length = (rank as f64 / if direction == 0 { 1.0 } else { 2.0 }).sqrt();
            ((PI * (unit as f64 + 0.5) * direction as f64 / rank as f64).cos() / length) as f32
        });
        let mix = Mat::from_fn(rank, rank, |direction, unit| cosines[(unit, direction)] * gains[direction]);
        let unmix = Mat::from_fn(rank, rank, |unit, direction| cosines[(unit, direction)] / gains[direction]);

        // Measured in its own error, a gate's estimate is the logit of its firing.
        let mut weights = self.gates.subrows(0, rank).to_owned();
        for (mut gate, variance) in weights.col_iter_mut().zip(&self.variances) {
            let missed = (variance - gate.as_ref().subrows(1, rank - 1).squared_norm_l2()).max(0.0);
            let error = (missed + ROUNDING_ERROR.powi(2) * variance).sqrt().max(1e-2 * gate[0].abs());
            gate *= Scale(LOGIT_SLOPE / error.max(1e-20));
        }
        Start { reduce: self.basis.subcols(0, rank) * mix, unmix, weights }
    }
}
