//! The feed-forward step: `down (activation(gate x + bias) × up x)`, over any set of a layer's neurons.

mod dense;
mod sparse;

use super::activations::{QUAD, Quad};
use super::memory::Aligned;
use super::{Activations, Pool, Rows};
use crate::model::Activation;

/// The weights of some neurons. `gate` and `up` have a row for each. With no `up`, its product is 1.
#[derive(Clone, Copy)]
pub(crate) struct Units<'a> {
    pub gate: Rows<'a>,
    pub gate_bias: Option<&'a [f32]>,
    pub up: Option<Rows<'a>>,
    pub down: Rows<'a>,
    /// Only an expert, all of whose neurons run, may have these two.
    pub up_bias: Option<&'a [f32]>,
    pub down_bias: Option<&'a [f32]>,
    pub activation: Activation,
}

impl Units<'_> {
    /// To the `gates` of these `neurons`.
    pub(crate) fn add_biases(&self, neurons: &[u32], gates: &mut [f32]) {
        if let Some(bias) = self.gate_bias {
            gates.iter_mut().zip(neurons).for_each(|(gate, &neuron)| *gate += bias[neuron as usize]);
        }
    }
}

/// Says whether a token (the first argument) runs a neuron (the second).
pub(crate) type Selected<'a> = &'a (dyn Fn(usize, usize) -> bool + Sync);

/// Scratch for the feed-forward step of any layer.
///
/// Every method adds to `out`, which is `[token][width]`.
pub(crate) struct FeedForward {
    width: usize,
    /// `[token][neuron]`: first the gates, then the neurons' outputs.
    hidden: Aligned<f32>,
    /// From one token to the next in `hidden`, in the last step.
    pitch: usize,
    ups: Aligned<f32>,
    hidden_quads: Aligned<Quad>,
    partial_sums: sparse::PartialSums,
}

impl FeedForward {
    /// `most_neurons` is the most that a token runs in one step, and `threads` is that of the pool that will be used.
    pub(crate) fn new(width: usize, most_neurons: usize, max_tokens: usize, threads: usize) -> Self {
        // Each run is padded to whole quads, and the shortest is a quarter of one.
        // Pages that are not needed stay untouched.
        let quads = max_tokens * (4 * most_neurons).div_ceil(QUAD);
        Self {
            width,
            hidden: Aligned::new(quads * QUAD),
            pitch: 0,
            ups: Aligned::new(quads * QUAD),
            hidden_quads: Aligned::new(quads),
            partial_sums: sparse::PartialSums::new(width, threads),
        }
    }

    /// A token's activations in the last step, if that ran every neuron of one run.
    pub(crate) fn outputs(&self, token: usize) -> &[f32] {
        &self.hidden[token * self.pitch..][..self.pitch]
    }

    /// Runs every neuron of `runs`, for any number of tokens. Each `down` has a row for each output.
    pub(crate) fn runs(&mut self, pool: &Pool, runs: &[Units<'_>], input: &Activations, out: &mut [f32]) {
        dense::by_output(self, pool, runs, &[], input.view(), out);
    }

    /// As `runs`, with each output multiplied by its weight. `weights` are `[run][token]`.
    pub(crate) fn weighted_runs(
        &mut self,
        pool: &Pool,
        runs: &[Units<'_>],
        weights: &[f32],
        input: &Activations,
        out: &mut [f32],
    ) {
        dense::by_output(self, pool, runs, weights, input.view(), out);
    }

    /// Runs the `picked` neurons for one token, and counts those that fired. `down` has a row for each neuron.
    pub(crate) fn neurons(
        &mut self,
        pool: &Pool,
        units: Units<'_>,
        picked: &[u32],
        input: &Activations,
        out: &mut [f32],
    ) -> usize {
        assert_eq!(input.tokens(), 1, "a list of neurons belongs to one token");
        let neurons = sparse::Neurons { units, picked, input: input.view() };
        neurons.add_to(pool, &mut self.partial_sums, &mut out[..self.width])
    }

    /// Runs the `selected` neurons, or all, for any number of tokens. `down` has a row for each neuron.
    pub(crate) fn neurons_batched(
        &mut self,
        pool: &Pool,
        units: Units<'_>,
        selected: Option<Selected<'_>>,
        input: &Activations,
        out: &mut [f32],
    ) {
        dense::by_neuron(self, pool, units, selected, input.view(), out);
    }
}
