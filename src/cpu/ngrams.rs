//! Adds the embeddings of a token's n-grams to its residual streams.

use std::ops::Range;

use super::norms::{normalise, sigmoid};
use super::{Disjoint, Pool, Streams};
use crate::model::{Activation, NgramSpec, Norm};
use crate::plan::ngram_history_places;

/// The channels of the convolution that a thread takes at a time. Every hidden size is a multiple of it.
const CHANNELS: usize = 32;

/// The vectors are those of [`NgramWeights`](crate::model::NgramWeights).
pub(crate) struct Ngrams<'a> {
    pub spec: NgramSpec,
    pub norms: &'a [f32],
    pub convolution: &'a [f32],
    pub epsilon: f32,
}

impl Ngrams<'_> {
    /// Adds each token's value to its streams, gated by how well each matches its key, and readies the convolution's inputs.
    ///
    /// `projected` is `[token][the key of each stream, and then the value]`, and its keys are overwritten. `output` is
    /// `[token][hidden_size]`, and has yet to join the streams.
    #[allow(unsafe_code)]
    pub(crate) fn add_gated(&self, pool: &Pool, streams: &mut Streams, projected: &mut [f32], output: &[f32]) {
        let (count, size, gains) = (streams.spec.count, streams.hidden_size, &streams.gains);
        let [values, normed, projected] = [&mut streams.values, &mut streams.normed, projected].map(Disjoint::new);
        pool.for_each_chunk(count * output.len(), size, |own| {
            let (token, stream) = (own.start / size / count, own.start / size % count);
            let part = |index: usize| (token * (count + 1) + index) * size..(token * (count + 1) + index + 1) * size;
            // SAFETY: one task has one stream of one token, and that stream's key. Nothing writes the values.
            let (values, scratch, key, value) = unsafe {
                (
                    values.slice(own.clone()),
                    normed.slice(own),
                    projected.slice(part(stream)),
                    projected.read(part(count)),
                )
            };
            let [key_norm, query_norm, input_norm] =
                [0, 1, 2].map(|norm| &self.norms[(norm * count + stream) * size..]);
            for ((query, held), output) in scratch.iter_mut().zip(&*values).zip(&output[token * size..]) {
                *query = held + gains[token * count + stream] * output;
            }
            normalise(scratch, Norm::Rms, query_norm, self.epsilon);
            normalise(key, Norm::Rms, key_norm, self.epsilon);
            let score = key.iter().zip(&*scratch).map(|(key, query)| key * query).sum::<f32>() / (size as f32).sqrt();
            let gate = sigmoid(signed_root(score));
            for ((held, gated), value) in values.iter_mut().zip(&mut *scratch).zip(value) {
                *gated = gate * value;
                *held += *gated;
            }
            normalise(scratch, Norm::Rms, input_norm, self.epsilon);
        });
    }

    /// Adds the activated convolution to the streams of some `rows`, which are a sequence's from `position` on.
    ///
    /// The sequence's `history` is `[run of channels][position % places][channel]` of earlier inputs.
    #[allow(unsafe_code)]
    pub(crate) fn add_convolved(
        &self,
        pool: &Pool,
        streams: &mut Streams,
        rows: Range<usize>,
        position: usize,
        history: &mut [f32],
    ) {
        let (width, inputs) = (streams.spec.count * streams.hidden_size, &streams.normed);
        let (places, reach) = (ngram_history_places(self.spec), self.spec.reach());
        if position == 0 {
            history.fill(0.0);
        }
        let (values, history) = (Disjoint::new(&mut streams.values), Disjoint::new(history));
        pool.for_each_chunk(width, CHANNELS, |channels| {
            // SAFETY: one task has these channels of every token, and their history.
            let history = unsafe { history.slice(places * channels.start..places * channels.end) };
            let history = history.as_chunks_mut::<CHANNELS>().0;
            for (position, row) in (position..).zip(rows.clone()) {
                let own = row * width + channels.start..row * width + channels.end;
                let mut sums = [0.0; CHANNELS];
                for (tap, weights) in self.convolution.chunks_exact(width).enumerate() {
                    let is_own = tap + 1 == self.spec.taps;
                    let seen = if is_own {
                        &inputs[own.clone()]
                    } else {
                        &history[(position + places - reach + tap * self.spec.longest) % places]
                    };
                    for ((sum, input), weight) in sums.iter_mut().zip(seen).zip(&weights[channels.clone()]) {
                        *sum += input * weight;
                    }
                }
                history[position % places].copy_from_slice(&inputs[own.clone()]);
                // SAFETY: as above.
                for (value, sum) in unsafe { values.slice(own) }.iter_mut().zip(sums) {
                    *value += Activation::Silu.apply(sum);
                }
            }
        });
    }
}

/// The square root of a score's size, with its sign.
fn signed_root(score: f32) -> f32 {
    if score == 0.0 { 0.0 } else { score.signum() * score.abs().max(NgramSpec::LEAST_SCORE).sqrt() }
}
