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
/// Rows that take each step together, in registers.
const LANES: usize = 32;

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
    /// `read` is called for each of so many rows in turn, to write it. The result has padding after them.
    pub(super) fn fit(&mut self, inputs: &Inputs, count: usize, mut read: impl FnMut(usize, &mut [f32])) -> Signs {
        let (width, rank) = inputs.directions.shape();
        let rows = count.next_multiple_of(LANES);
        self.weights.resize_with(rows, width, |_, _| 0.0);
        // With a pitch that is a power of two, the rows would evict each other from the cache.
        let pitch = width + 16;
        self.tile.resize(TILE * pitch, 0.0);
        for first in (0..rows).step_by(TILE) {
            for (index, row) in (first..).zip(self.tile.chunks_mut(pitch)) {
                if index < count { read(index, &mut row[..width]) } else { row.fill(0.0) }
            }
            let tile: [&[f32]; TILE] = std::array::from_fn(|row| &self.tile[row * pitch..][..width]);
            for column in 0..width {
                self.weights.col_as_slice_mut(column)[first..][..TILE].copy_from_slice(&tile.map(|row| row[column]));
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
            pulp::Arch::new().dispatch(Sweep { fit: &mut fit, is_first: sweep == 0, agreements: &mut agreements });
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

/// One pass over the columns, with the widest vectors that the processor has.
struct Sweep<'a, 'b> {
    fit: &'a mut Fit<'b>,
    is_first: bool,
    /// For each row, the sum of its weights times their signs.
    agreements: &'a mut [f32],
}

impl pulp::WithSimd for Sweep<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        let Fit { inputs, weights, missed, result: Signs { signs, scales, .. }, .. } = self.fit;
        let (mut pulls, plain) = (Mat::<f32>::zeros(weights.nrows(), WORD), inputs.rest + DAMPING);
        for (word, signs) in signs.iter_mut().enumerate() {
            let (directions, covariance) = (inputs.directions.subrows(word * WORD, WORD), &inputs.covariances[word]);
            // How much each column's error would have to fall to cancel the errors that it is correlated with.
            matmul(&mut pulls, Accum::Replace, &*missed, directions.transpose(), 1.0, Par::Seq);
            let tiles = signs.as_chunks_mut::<LANES>().0.iter_mut().zip(self.agreements.as_chunks_mut::<LANES>().0);
            for (tile, (signs, agreements)) in tiles.enumerate() {
                let (scales, mut changes) = (scales.as_chunks::<LANES>().0[tile], [[0.0; LANES]; WORD]);
                for (bit, covariance) in covariance.iter().enumerate() {
                    let weights = weights.col_as_slice(word * WORD + bit).as_chunks::<LANES>().0[tile];
                    let place = &mut pulls.col_as_slice_mut(bit).as_chunks_mut::<LANES>().0[tile];
                    let mut pull = *place;
                    for (factor, change) in covariance.iter().zip(&changes[..bit]) {
                        for lane in 0..LANES {
                            pull[lane] += factor * change[lane];
                        }
                    }
                    for lane in 0..LANES {
                        let old = if self.is_first { weights[lane] } else { scales[lane] * sign(signs[lane], bit) };
                        let is_positive = pull[lane] + covariance[bit] * old + plain * weights[lane] > 0.0;
                        signs[lane] = signs[lane] & !(1 << bit) | u32::from(is_positive) << bit;
                        let new = if is_positive { 1.0 } else { -1.0 };
                        changes[bit][lane] = old - scales[lane] * new;
                        agreements[lane] += weights[lane] * new;
                    }
                    *place = changes[bit];
                }
            }
            // Each pull has been replaced by the change in its column's error.
            matmul(&mut *missed, Accum::Add, &pulls, directions, 1.0, Par::Seq);
        }
    }
}

impl Fit<'_> {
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
