//! A layer's recorded tokens, whitened, and split into those to fit to and those to judge by.

use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Col, Mat, Scale, get_global_parallelism};

use super::moment_factor;
use crate::{Error, Result};

/// One run of tokens in this many is held out. In runs, because neighbours are alike.
const HELD_OUT: usize = 8;
const RUN: usize = 64;

pub(super) struct Samples<'a> {
    pub fitting: Tokens<'a>,
    pub held_out: Tokens<'a>,
    /// Lower triangular: an input over its size is `factor · whitened`.
    pub factor: Mat<f32>,
    /// Its product with any whitened input is as near to 1 as can be. Residual streams have a large constant part.
    pub steady: Col<f32>,
    /// The median of the inputs' sizes.
    pub typical_size: f32,
}

pub(super) struct Tokens<'a> {
    /// `width × tokens`
    pub inputs: Mat<f32>,
    /// `[token][neuron]`
    pub activations: Vec<&'a [f32]>,
}

impl<'a> Samples<'a> {
    pub(super) fn new(inputs: &[f32], activations: &'a [f32], width: usize, centred: bool) -> Result<Self> {
        let count = inputs.len() / width;
        if count < HELD_OUT {
            return Err(Error::InvalidInput(format!("{count} tokens are too few to fit to: give a longer text")));
        }
        let (neurons, run) = (activations.len() / count, RUN.min(count / HELD_OUT));
        let mut sizes: Vec<_> = inputs.chunks(width).map(|input| size(input, centred)).collect();
        let [mut fitting, mut held_out] = [false, true].map(|held| {
            let tokens: Vec<_> = (0..count).filter(|token| (token / run % HELD_OUT == HELD_OUT - 1) == held).collect();
            Tokens {
                inputs: Mat::from_fn(width, tokens.len(), |row, at| {
                    inputs[tokens[at] * width + row] / sizes[tokens[at]]
                }),
                activations: tokens.iter().map(|token| &activations[token * neurons..][..neurons]).collect(),
            }
        });

        // The fewer the tokens, the less their moments say about directions that they did not take.
        let factor = moment_factor(fitting.inputs.as_ref(), 0.005 + 0.25 * width as f32 / count as f32)?;
        for tokens in [&mut fitting, &mut held_out] {
            solve_lower_triangular_in_place(factor.as_ref(), tokens.inputs.as_mut(), get_global_parallelism());
        }
        let mut mean = Col::zeros(width);
        fitting.inputs.col_iter().for_each(|input| mean += input);
        mean *= Scale(1.0 / fitting.inputs.ncols() as f32);
        if mean.squared_norm_l2() < f32::EPSILON {
            mean[0] = 1.0;
        }
        let steady = &mean * Scale(mean.squared_norm_l2().recip());
        let typical_size = *sizes.select_nth_unstable_by(count / 2, f32::total_cmp).1;
        Ok(Self { fitting, held_out, factor, steady, typical_size })
    }
}

fn size(input: &[f32], centred: bool) -> f32 {
    let count = input.len() as f32;
    let mean = if centred { input.iter().sum::<f32>() / count } else { 0.0 };
    (input.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / count).sqrt().max(1e-4)
}

/// Of one token. Each token counts alike, since a few, such as a text's first, can have vast activations.
pub(super) fn energy(activations: &[f32]) -> f32 {
    activations.iter().map(|value| value * value).sum()
}
