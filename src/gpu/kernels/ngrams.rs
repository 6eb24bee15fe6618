//! Adds the embeddings of each token's n-grams to its residual streams.

use super::{FULL_WORKGROUP, FloatRows, Kernels, Streams};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::NgramSpec;
use crate::plan::ngram_history_places;

/// The vectors are those of [`NgramWeights`](crate::model::NgramWeights).
pub(crate) struct Ngrams {
    pub spec: NgramSpec,
    pub norms: Binding,
    pub convolution: Binding,
    pub epsilon: f32,
    /// The key of each stream, and then the value.
    pub projected: FloatRows,
    /// Each sequence's earlier inputs of the convolution.
    pub histories: Binding,
}

impl Kernels<'_> {
    /// The block's output counts as part of the streams, and is left to join them later.
    pub(crate) fn add_ngrams(&self, ngrams: &Ngrams, streams: &Streams) -> [Call; 3] {
        let call = |kernel| streams.bind(self.call(kernel, FULL_WORKGROUP)).bind("normed", &streams.normed);
        let convolve = call("ngram_convolve")
            .number("CHUNKS", streams.width() / 4)
            .number("TAPS", ngrams.spec.taps)
            .number("DILATION", ngrams.spec.longest)
            .number("PLACES", ngram_history_places(ngrams.spec))
            .bind("convolution", &ngrams.convolution)
            .bind("histories", &ngrams.histories)
            .labelled("n-gram convolution");
        let workgroups = streams.width().div_ceil(4 * FULL_WORKGROUP);
        [
            call("ngram_gate")
                .bind("projected", &ngrams.projected.rows)
                .param("projected_pitch", ngrams.projected.pitch)
                .bind("norm_weights", &ngrams.norms)
                .param("epsilon", ngrams.epsilon.to_bits() as usize)
                .param("least_score", NgramSpec::LEAST_SCORE.to_bits() as usize)
                .grid(streams.spec.count, Height::PerTokens(1))
                .labelled("n-gram gate"),
            convolve.clone().grid(workgroups, Height::PerTokens(1)),
            convolve.flag("REMEMBERS", true).grid(workgroups, Height::PerSegments(1)),
        ]
    }
}
