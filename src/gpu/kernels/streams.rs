//! Several residual streams, and the steps between the products of their hyper-connections.

use super::{FULL_WORKGROUP, FloatRows, Input, Kernels, Transform};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::StreamsSpec;
use crate::plan::PITCH;

/// The threads of `stream_mix`. They are few, so that one token makes several workgroups.
const MIX_THREADS: usize = 64;

/// The streams of a batch's tokens.
pub(crate) struct Streams {
    pub spec: StreamsSpec,
    /// `[token][stream][hidden_size]`
    pub values: Binding,
    /// What has yet to join the streams, with nothing between the rows.
    pub block_output: FloatRows,
    /// The last product of `down` and `inject`. The logits of the gains follow its `rank` columns.
    pub low_rank: FloatRows,
    /// Scratch as large as `values`.
    pub normed: Binding,
}

impl Streams {
    /// The floats of a token's streams.
    pub(crate) fn width(&self) -> usize {
        self.spec.count * self.block_output.columns
    }

    pub(super) fn bind(&self, call: Call) -> Call {
        call.number("STREAMS", self.spec.count)
            .number("STREAM_CHUNKS", self.block_output.columns / 4)
            .number("RANK", self.spec.rank)
            .bind("streams", &self.values)
            .bind("block_output", &self.block_output.rows)
            .bind("low_rank", &self.low_rank.rows)
            .param("low_rank_pitch", self.low_rank.pitch)
    }
}

impl Kernels<'_> {
    /// Adds the block's output to the streams, and makes `input` their norms over their number. Returns the calls, and
    /// where those norms lie as floats.
    pub(crate) fn stream_norms(
        &self,
        streams: &Streams,
        weights: &Binding,
        epsilon: f32,
        input: &Input,
    ) -> (Vec<Call>, FloatRows) {
        let columns = streams.width();
        let call = streams
            .bind(self.call("stream_norms", FULL_WORKGROUP))
            .number("STEPS", streams.block_output.columns.div_ceil(4 * FULL_WORKGROUP))
            .bind("norm_weights", weights)
            .param("epsilon", epsilon.to_bits() as usize)
            .grid(streams.spec.count, Height::PerTokens(1))
            .labelled("stream norms");
        if !self.tokens.is_many() {
            let normed = FloatRows { rows: input.values.clone(), columns, pitch: columns.next_multiple_of(PITCH) };
            return (vec![input.stored_by(call, columns)], normed);
        }
        let normed = FloatRows { rows: streams.normed.clone(), columns, pitch: columns };
        (vec![call.bind("out", &normed.rows), self.make_input(&normed, &Transform::None, input)], normed)
    }

    /// Makes `input` the gated sum of the streams' norms, and empties the block's output. `scratch` has a row for that sum.
    pub(crate) fn mix_into_input(
        &self,
        streams: &Streams,
        normed: &FloatRows,
        gates: &FloatRows,
        scratch: &FloatRows,
        input: &Input,
    ) -> Vec<Call> {
        let call = self.stream_mix(streams, normed, gates).flag("CLEARS", true);
        if self.tokens.is_many() {
            vec![call.bind("out", &scratch.rows), self.make_input(scratch, &Transform::None, input)]
        } else {
            vec![input.stored_by(call, scratch.columns)]
        }
    }

    /// Replaces the block's output with the gated sum of the streams' norms.
    pub(crate) fn mix_into_output(&self, streams: &Streams, normed: &FloatRows, gates: &FloatRows) -> Call {
        self.stream_mix(streams, normed, gates).bind("out", &streams.block_output.rows)
    }

    fn stream_mix(&self, streams: &Streams, normed: &FloatRows, gates: &FloatRows) -> Call {
        streams
            .bind(self.call("stream_mix", MIX_THREADS))
            .bind("normed", &normed.rows)
            .param("normed_pitch", normed.pitch)
            .bind("gates", &gates.rows)
            .param("gate_pitch", gates.pitch)
            .grid(streams.block_output.columns.div_ceil(4 * MIX_THREADS), Height::PerTokens(1))
            .labelled("stream mix")
    }
}
