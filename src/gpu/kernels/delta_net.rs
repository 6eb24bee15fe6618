//! The gated delta rule. The same kernels take one token, rows of several sequences, and a prompt.

use super::{FloatRows, Kernels};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::{DeltaNetSpec, DeltaNetVectors, MAX_HEAD_SIZE};

/// A thread for each four values of the largest head.
const THREADS: usize = MAX_HEAD_SIZE / 4;
/// The threads that share a line of a state. Few subgroups are narrower, so they seldom need a barrier.
const TEAM: usize = 8;

/// The floats that the convolution leaves for each token, as `lib/delta_net.wgsl` lays them out.
pub(crate) fn convolved_width(spec: DeltaNetSpec) -> usize {
    spec.qkv_width() + 4 * spec.value_heads
}

/// One layer's delta rule.
pub(crate) struct DeltaNet {
    pub spec: DeltaNetSpec,
    pub vectors: DeltaNetVectors<Binding>,
    /// The epsilon of the RMS norm over each head of the output.
    pub epsilon: f32,
    pub projected: FloatRows,
    /// Scratch.
    pub convolved: FloatRows,
    pub states: Binding,
    /// `[token][value_width]`, with nothing between the rows.
    pub out: Binding,
}

impl Kernels<'_> {
    /// Advances each segment's state over its rows, and writes their gated outputs.
    pub(crate) fn delta_net(&self, layer: &DeltaNet) -> [Call; 3] {
        let spec @ DeltaNetSpec { key_heads, value_heads, head_size, .. } = layer.spec;
        let call = |kernel, label| {
            self.call(kernel, THREADS)
                .labelled(label)
                .number("KEY_HEADS", key_heads)
                .number("VALUE_HEADS", value_heads)
                .number("HEAD_SIZE", head_size)
                .number("TAPS", spec.taps)
                .number("STATE_FLOATS", spec.state_floats())
                .bind("projected", &layer.projected.rows)
                .param("projected_pitch", layer.projected.pitch)
                .bind("convolved", &layer.convolved.rows)
                .param("convolved_pitch", layer.convolved.pitch)
                .bind("states", &layer.states)
                .bind("out", &layer.out)
        };
        [
            call("delta_convolve", "convolution")
                .bind("convolution", &layer.vectors.convolution)
                .bind("decay", &layer.vectors.decay)
                .param("length_epsilon", DeltaNetSpec::LENGTH_EPSILON.to_bits() as usize)
                .grid(2 * key_heads + value_heads, Height::PerTokens(1)),
            call("delta_rule", "delta rule")
                .flag("CYCLES_KEY_HEADS", spec.cycles_key_heads)
                .number("TEAM", TEAM)
                .number("STEPS", head_size.div_ceil(4 * TEAM))
                .grid(spec.value_width() * TEAM / THREADS, Height::PerSegments(1)),
            call("delta_gate", "delta gate")
                .flag("SIGMOID_GATE", spec.has_sigmoid_gate)
                .bind("norm_weights", &layer.vectors.norm)
                .param("epsilon", layer.epsilon.to_bits() as usize)
                .grid(value_heads, Height::PerTokens(1)),
        ]
    }
}
