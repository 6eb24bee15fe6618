//! Rounds rows to signs, column by column, so that each sign makes up for the errors of the others.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatRef, Par};

use super::inputs::Inputs;
use crate::model::sketch::WORD;

/// The first sweep knows only the errors before a column. The later ones revise each sign, knowing all.
const SWEEPS: usize = 3;
/// Added to the variance in every direction, so that the fit holds for text that is unlike the calibration.
const DAMPING: f32 = 0.4;
/// The first sweep's scale, over the mean size of a row's weights. The errors that are fed back make them larger.
const FIRST_SCALE: f32 = 1.1;
/// Rows that are read before they are laid on their side: a cache line of each column.
const TILE: usize = 16;

/// Row `i` is about `scales[i] × signs`, and its products are then off by about `errors[i]`.
pub(super) struct Signs {
    /// `[width / WORD][row]`. A set bit is +1.
    pub signs: Vec<Vec<u32>>,
    pub scales: Vec<f32>,
    pub errors: Vec<f32>,
}

pub(super) struct Scratch {
    /// `rows × width`. Columns are contiguous, so all rows take each step together.
    weights: Mat<f32>,
    tile: Vec<f32>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self { weights: Mat::new(), tile: Vec::new() }
    }
}

impl Scratch {
    /// `read` is called for each of the `rows` in turn, to write it.
    pub(super) fn fit(&mut self, inputs: &Inputs, rows: usize, mut read: impl FnMut(usize, &mut [f32])) -> Signs {
        let (width, rank) = inputs.directions.shape();
        self.weights.resize_with(rows, width, |_, _| 0.0);
        // With a pitch that is a power of two, the rows would evict each other from the cache.
 let pitch = width + 16;
 self.tile.resize(TILE * pitch, 0.0);
        for first in (0..rows).step_by(TILE) {
            let count = TILE.min(rows - first);
            self.tile.chunks_mut(pitch).take(count).enumerate().for_each(|(index, row)| read(first + index, &mut row[..width]));
            for column in 0..width {
                let out = &mut self.weights.col_as_slice_mut(column)[first..first + count];
                out.iter_mut().zip(self.tile[column..].iter().step_by(pitch)).for_each(|(out, value)| *out = *value);
            }
        }

        let (mut sizes, mut squares) = (vec![0.0; rows], vec![0.0; rows]);
        for column in 0..width {
            for ((size, square), weight) in sizes.iter_mut().zip(&mut squares).zip(self.weights.col_as_slice(column)) {
                *size += weight.abs();
                *square += weight * weight;
            }
        }
        let mut fit = Fit {
            inputs,
            weights: &self.weights,
            wanted: product(self.weights.as_ref(), inputs.directions.as_ref()),
            missed: Mat::zeros(rows, rank),
            squares,
            result: Signs {
                signs: vec![vec![0; rows]; width / WORD],
                scales: sizes.iter().map(|size| FIRST_SCALE * size / width as f32).collect(),
                errors: vec![0.0; rows],
            },
        };
        for sweep in 0..SWEEPS {
            let mut agreements = vec![0.0; rows];
            for word in 0..width / WORD {
 pulp::Arch::new().dispatch(#[inline(always)] || fit.round_word(word, sweep == 0, &mut agreements));
 }
            fit.rescale(&agreements);
        }
        fit.result
    }
}

/// On this thread alone, since the others have rows of their own.
fn product(left: MatRef<f32>, right: MatRef<f32>) -> Mat<f32> {
    let mut out = Mat::zeros(left.nrows(), right.ncols());
    matmul(&mut out, Accum::Replace, left, right, 1.0, Par::Seq);
    out
}

struct Fit<'a> {
    inputs: &'a Inputs,
    weights: &'a Mat<f32>,
    /// `rows × rank`: the rows along the inputs' directions, and their errors so far.
    wanted: Mat<f32>,
    missed: Mat<f32>,
    /// Of each row's weights.
    squares: Vec<f32>,
    result: Signs,
}

#[inline(always)]
fn sign(bits: u32, bit: usize) -> f32 {
    if bits >> bit & 1 == 1 { 1.0 } else { -1.0 }
}

impl Fit<'_> {
    /// Adds each weight times its sign to its row's `agreements`.
    #[inline(always)]
    fn round_word(&mut self, word: usize, first_sweep: bool, agreements: &mut [f32]) {
        let directions = self.inputs.directions.subrows(word * WORD, WORD);
        let covariance = product(directions, directions.transpose());
        // How much each column's error would have to fall to cancel the errors that it is correlated with.
        let mut pulls = product(self.missed.as_ref(), directions.transpose());
        let mut changes = Mat::<f32>::zeros(self.weights.nrows(), WORD);
        let (signs, scales) = (&mut self.result.signs[word], &self.result.scales);
        for bit in 0..WORD {
            let (own, plain) = (covariance[(bit, bit)], self.inputs.rest + DAMPING);
            let columns = self.weights.col_as_slice(word * WORD + bit).iter().zip(pulls.col_as_slice(bit)).zip(scales);
            let outputs = signs.iter_mut().zip(changes.col_as_slice_mut(bit)).zip(&mut *agreements);
            for (((&weight, pull), scale), ((bits, change), agreement)) in columns.zip(outputs) {
                let old = if first_sweep { weight } else { scale * sign(*bits, bit) };
                *bits = *bits & !(1 << bit) | u32::from(pull + own * old + plain * weight > 0.0) << bit;
                *change = old - scale * sign(*bits, bit);
                *agreement += weight * sign(*bits, bit);
            }
            for later in bit + 1..WORD {
                let (factor, changes) = (covariance[(later, bit)], changes.col_as_slice(bit));
                for (pull, change) in pulls.col_as_slice_mut(later).iter_mut().zip(changes) { *pull += factor * change; }
            }
        }
        matmul(&mut self.missed, Accum::Add, &changes, directions, 1.0, Par::Seq);
    }

    /// Gives each row the scale that suits its signs best.
    fn rescale(&mut self, agreements: &[f32]) {
        let ((width, rank), rest) = (self.inputs.directions.shape(), self.inputs.rest);
        for (row, agreement) in agreements.iter().enumerate().filter(|(row, _)| self.squares[*row] > 0.0) {
            let (wanted, scale) = (self.wanted.row(row), &mut self.result.scales[row]);
            let (mut shared, mut own) = (rest * *scale * agreement, rest * *scale * *scale * width as f32);
            for direction in 0..rank {
                let got = wanted[direction] - self.missed[(row, direction)];
                (shared, own) = (shared + got * wanted[direction], own + got * got);
            }
            let gain = if shared > 0.0 && own > 0.0 { shared / own } else { 1.0 };
            *scale *= gain;
            let mut variance = rest * (self.squares[row] - *scale * (2.0 * agreement - *scale * width as f32));
            for direction in 0..rank {
                let missed = &mut self.missed[(row, direction)];
                *missed = wanted[direction] - gain * (wanted[direction] - *missed);
                variance += *missed * *missed;
            }
            self.result.errors[row] = variance.max(0.0).sqrt();
        }
    }
}
