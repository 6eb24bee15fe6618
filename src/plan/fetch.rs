//! How many cold neurons a sketch picks in each layer, and what that costs in quality.

use serde::Serialize;

use super::ranking::Ranking;
use super::rules::{greatest, neuron_bytes};
use crate::model::Weights;
use crate::model::sketch::Sketches;

/// The added KL, in nats, that the default fetch stays under on the costliest kind of text.
pub(super) const DEFAULT_KL: f64 = 0.05;
pub(super) const LEAST_MEASURED_FETCH: f64 = 0.25;
/// A layer's KL falls by a factor of e with about this share more of its cold neurons.
const SHARE_PER_FOLD: f64 = 0.28;
/// The most that a layer's share differs from that of a layer of middling KL.
const MOST_SHIFT: f64 = 0.4;
/// The steps in which the shares are searched.
const STEPS: usize = 1 << 16;

/// What runs of a layer's neurons, for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Choice {
    /// So many of the first always run.
    pub always: u32,
    /// A sketch picks so many of the others.
    pub picks: u32,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct CurvePoint {
    pub fetch: f64,
    pub kl: f64,
}

pub(super) struct Fetch {
    /// What a token reads as a share of `exact_bytes`, which are what a token reads from RAM in an exact run.
    pub share: f64,
    pub exact_bytes: usize,
    /// The most KL to expect, in nats: that of the costliest kind of text.
    pub kl: f64,
    pub curve: Vec<CurvePoint>,
}

/// A hot set, and the cold neurons that its sketches choose from.
pub(crate) struct Thinning<'a> {
    weights: &'a Weights,
    sketches: &'a Sketches,
    /// The number of hot neurons in each layer.
    hot: Vec<usize>,
}

impl<'a> Thinning<'a> {
    pub(super) fn new(weights: &'a Weights, sketches: &'a Sketches, hot: Vec<usize>) -> Self {
        Self { weights, sketches, hot }
    }

    /// As a plan would have it with that share of all neurons hot.
    pub(crate) fn with_hot_share(weights: &'a Weights, sketches: &'a Sketches, share: f64) -> Self {
        let ranking = Ranking::new(weights);
        Self::new(weights, sketches, ranking.hot_neurons((share * ranking.units() as f64) as usize))
    }

    fn cold(&self) -> impl Iterator<Item = usize> {
        self.weights.config.layers.iter().zip(&self.hot).map(|(layer, hot)| layer.ffn.dense_size() - hot)
    }

    fn bytes(&self, neurons: impl Iterator<Item = usize>) -> usize {
        self.weights.layers.iter().zip(neurons).map(|(layer, neurons)| neuron_bytes(layer, neurons)).sum()
    }

    pub(crate) fn cold_bytes(&self) -> usize {
        self.bytes(self.cold())
    }

    /// Picks at most so many `bytes` in all, and more of them in the layers where skipping costs more.
    pub(crate) fn choices(&self, bytes: f64) -> Vec<Choice> {
        let logarithms = self.sketches.layer_kl.iter().map(|&kl| f64::from(kl.max(f32::MIN_POSITIVE)).ln());
        let mean = logarithms.clone().sum::<f64>() / self.hot.len() as f64;
        let shifts: Vec<_> =
            logarithms.map(|it| (SHARE_PER_FOLD * (it - mean)).clamp(-MOST_SHIFT, MOST_SHIFT)).collect();
        let picks = |step: usize| {
            // From none in any layer to all in every layer.
            let level = step as f64 / STEPS as f64 * (1.0 + 2.0 * MOST_SHIFT) - MOST_SHIFT;
            let picks = move |(cold, shift): (usize, &f64)| ((level + shift).clamp(0.0, 1.0) * cold as f64).round();
            self.cold().zip(&shifts).map(move |layer| picks(layer) as usize)
        };
        let step = greatest(STEPS, |step| self.bytes(picks(step)) as f64 <= bytes);
        self.hot
            .iter()
            .zip(picks(step))
            .map(|(&hot, picks)| Choice { always: hot as u32, picks: picks as u32 })
            .collect()
    }

    /// The share that is `asked` for, or else the least that keeps under [`DEFAULT_KL`], in hundredths.
    pub(super) fn fetch(&self, asked: Option<f64>, exact_bytes: usize) -> Fetch {
        let neurons: usize = self.weights.config.layers.iter().map(|layer| layer.ffn.dense_size()).sum();
        let hot_share = self.hot.iter().sum::<usize>() as f64 / neurons as f64;
        let picked_per_fetch = exact_bytes as f64 / self.cold_bytes().max(1) as f64;
        let point =
            |fetch: f64| CurvePoint { fetch, kl: self.sketches.expected_kl(hot_share, fetch * picked_per_fetch) };
        let mut hundredths =
            (1..100).map(|percent| f64::from(percent) / 100.0).filter(|it| *it >= LEAST_MEASURED_FETCH);
        let share = asked.or_else(|| hundredths.find(|&fetch| point(fetch).kl < DEFAULT_KL)).unwrap_or(1.0);
        let curve = (2..10).map(|tenths| point(f64::from(tenths) / 10.0)).collect();
        Fetch { share, kl: point(share).kl, exact_bytes, curve }
    }
}
