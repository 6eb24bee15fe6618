//! Rounds weights to Q4_0 so that their products change least: each weight makes up for the errors of those rounded
//! before it, as in GPTQ. Plain rounding would let the hidden units' lift multiply every error.

use std::array::from_fn;

use faer::linalg::triangular_solve::solve_upper_triangular_in_place;
use faer::{Mat, MatRef, get_global_parallelism};
use half::f16;
use rayon::prelude::*;

use super::FORMAT;
use crate::format::block::GROUP;

const BLOCK_BYTES: usize = FORMAT.block_bytes();

pub(super) struct Rounded {
    /// In the shape and scale of the weights.
    pub values: Mat<f32>,
    /// A file's row for each column, times the scale.
    pub rows: Vec<u8>,
}

impl Rounded {
    /// `weights` is `inputs × outputs`, and `factor` is the lower Cholesky factor of the inputs' second moments.
    pub(super) fn new(weights: MatRef<f32>, factor: MatRef<f32>, scale: f32) -> Self {
        let (inputs, outputs) = weights.shape();
        let row_bytes = FORMAT.file_bytes(inputs);
        let (mut errors, mut rows) = (Mat::<f32>::zeros(inputs, outputs), vec![0; outputs * row_bytes]);
        // The cost is |factorᵀ · errors|², each of whose terms holds only its own error and later ones.
        for first in (0..inputs).step_by(GROUP).rev() {
            let (end, own) = (first + GROUP, factor.submatrix(first, first, GROUP, GROUP));
            let mut owed = factor.get(end.., first..end).transpose() * errors.get(end.., ..);
            solve_upper_triangular_in_place(own.transpose(), owed.as_mut(), get_global_parallelism());
            let feedback =
                from_fn(|later| from_fn(|at| if at < later { own[(later, at)] / own[(at, at)] } else { 0.0 }));

            let round = |(output, row): (usize, &mut [u8])| {
                let wanted = from_fn(|at| (weights[(first + at, output)] - owed[(at, output)]) * scale);
                round_block(wanted, &feedback, &mut row[FORMAT.file_bytes(first)..][..BLOCK_BYTES])
            };
            let blocks: Vec<_> = rows.par_chunks_mut(row_bytes).enumerate().map(round).collect();
            for (output, block) in blocks.into_iter().enumerate() {
                for (input, value) in (first..).zip(block) {
                    errors[(input, output)] = value / scale - weights[(input, output)];
                }
            }
        }
        Self { values: errors + weights, rows }
    }
}

/// Returns the values that `block` then holds.
fn round_block(wanted: [f32; GROUP], feedback: &[[f32; GROUP]; GROUP], block: &mut [u8]) -> [f32; GROUP] {
    let extreme = wanted.into_iter().max_by(|left, right| left.abs().total_cmp(&right.abs())).unwrap_or(0.0);
    let step = f16::from_f32(extreme / -8.0);
    block[..2].copy_from_slice(&step.to_le_bytes());
    let (step, mut values) = (step.to_f32(), wanted);
    for at in (0..GROUP).rev() {
        let quant = if step == 0.0 { 0.0 } else { (values[at] / step).round().clamp(-8.0, 7.0) };
        block[2 + at % 16] |= ((quant + 8.0) as u8) << (at / 16 * 4);
        values[at] = quant * step;
        let error = values[at] - wanted[at];
        values.iter_mut().zip(&feedback[at]).for_each(|(value, share)| *value -= share * error);
    }
    values
}
