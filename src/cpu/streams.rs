//! The arithmetic of several residual streams, between the products of their hyper-connections.

use super::norms::{normalise, sigmoid};
use super::{Disjoint, Pool};
use crate::model::{Activation, Norm, StreamsSpec};

/// The values of a mean that a thread takes at a time. Every hidden size is a multiple of it.
const COLUMNS: usize = 32;

/// The streams of a batch's tokens.
pub(crate) struct Streams {
    pub(super) spec: StreamsSpec,
    pub(super) hidden_size: usize,
    /// `[token][stream][hidden_size]`
    pub(super) values: Vec<f32>,
    /// `[token][stream]`: what the last block's output is multiplied by as it joins each stream.
    pub(super) gains: Vec<f32>,
    /// `[token][stream][hidden_size]`: the norm of each stream over the number of streams, or scratch.
    pub(super) normed: Vec<f32>,
}

impl Streams {
    pub(crate) fn new(spec: StreamsSpec, hidden_size: usize, max_tokens: usize) -> Self {
        let zeros = |width: usize| vec![0.0; max_tokens * spec.count * width];
        Self { spec, hidden_size, values: zeros(hidden_size), gains: zeros(1), normed: zeros(hidden_size) }
    }

    /// Empties the streams of so many `tokens`, so that the first output to join them is copied to each.
    pub(crate) fn clear(&mut self, tokens: usize) {
        self.values[..tokens * self.spec.count * self.hidden_size].fill(0.0);
        self.gains.fill(1.0);
    }

    pub(crate) fn count(&self) -> usize {
        self.spec.count
    }

    /// Replaces one `stream` of each token with its row of `rows`, which is `[token][hidden_size]`.
    pub(crate) fn set(&mut self, stream: usize, rows: &[f32]) {
        let own = self.values.chunks_mut(self.hidden_size).skip(stream).step_by(self.spec.count);
        for (values, row) in own.zip(rows.chunks(self.hidden_size)) {
            values.copy_from_slice(row);
        }
    }

    /// Copies the streams of as many tokens as `out` has room for.
    pub(crate) fn copy_to(&self, out: &mut [f32]) {
        out.copy_from_slice(&self.values[..out.len()]);
    }

    /// Adds `output`, which is `[token][hidden_size]`, to each stream by its gain. Returns their norms over their number.
    #[allow(unsafe_code)]
    pub(crate) fn join(&mut self, pool: &Pool, output: &[f32], weights: &[f32], epsilon: f32) -> &[f32] {
        let (count, size, gains) = (self.spec.count, self.hidden_size, &self.gains);
        let (values, normed) = (Disjoint::new(&mut self.values), Disjoint::new(&mut self.normed));
        pool.for_each_chunk(count * output.len(), size, |own| {
            let row = own.start / size;
            // SAFETY: one task has one stream of one token.
            let (values, normed) = unsafe { (values.slice(own.clone()), normed.slice(own)) };
            for (value, output) in values.iter_mut().zip(&output[row / count * size..]) {
                *value += gains[row] * output;
            }
            normed.copy_from_slice(values);
            normalise(normed, Norm::Rms, &weights[row % count * size..], epsilon);
            for value in normed {
                *value *= (count as f32).recip();
            }
        });
        &self.normed[..count * output.len()]
    }

    /// Activates the first `rank` values of each row of `low_rank`, and takes the next gains from any that follow them.
    pub(crate) fn activate(&mut self, low_rank: &mut [f32], pitch: usize) {
        for (row, gains) in low_rank.chunks_mut(pitch).zip(self.gains.chunks_mut(self.spec.count)) {
            let (hidden, logits) = row.split_at_mut(self.spec.rank);
            for value in hidden {
                *value = Activation::Silu.apply(*value);
            }
            for (gain, logit) in gains.iter_mut().zip(logits) {
                *gain = 2.0 * sigmoid(*logit);
            }
        }
    }

    /// Writes to `out`, which is `[token][hidden_size]`, the mean of the streams' norms times the sigmoid of their `gates`.
    #[allow(unsafe_code)]
    pub(crate) fn mix(&self, pool: &Pool, gates: &[f32], out: &mut [f32]) {
        let (count, size, length) = (self.spec.count, self.hidden_size, out.len());
        let out = Disjoint::new(out);
        pool.for_each_chunk(length, COLUMNS, |own| {
            let (token, column) = (own.start / size, own.start % size);
            // SAFETY: one task has these values.
            let sums = unsafe { out.slice(own) };
            sums.fill(0.0);
            for stream in 0..count {
                let start = (token * count + stream) * size + column;
                for ((sum, value), gate) in sums.iter_mut().zip(&self.normed[start..]).zip(&gates[start..]) {
                    *sum += value * sigmoid(*gate);
                }
            }
        });
    }
}
