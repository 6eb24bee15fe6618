//! The gated delta rule. A few rows run one after another, and a prompt runs in the chunked form.

use super::{FloatRows, Kernels};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::{DeltaNetSpec, DeltaNetVectors, MAX_HEAD_SIZE};
use crate::plan::MAX_SEGMENTS;

/// A thread for each four values of the largest head.
const THREADS: usize = MAX_HEAD_SIZE / 4;
/// The threads that share a line of a state. Few subgroups are narrower, so they seldom need a barrier.
const TEAM: usize = 8;

/// The sizes that `lib/delta_tiles.wgsl` is written for: the tokens of a tile, which is also the lines of a state in a
/// workgroup; that workgroup's threads; and the largest head.
const TILE: usize = 16;
const TILE_THREADS: usize = 128;
const LARGEST_TILED_HEAD: usize = 128;
/// The bytes of workgroup memory that the chunked form may take.
const TILE_BYTES: usize = 30 << 10;
/// The chunks of four floats that the chunked form keeps for each value head of a token.
const COEFFICIENT_CHUNKS: usize = 2 * TILE / 4 + 1;
/// The bytes of weights that a GEMM multiplies in the time that the chunked form takes for each float of a state.
const STATE_COST: usize = 24;

/// The floats of each token's convolved row, as `lib/delta_net.wgsl` lays them out.
pub(crate) fn convolved_width(spec: DeltaNetSpec) -> usize {
    spec.qkv_width() + 4 * (1 + COEFFICIENT_CHUNKS) * spec.value_heads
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
    pub(crate) fn delta_net(&self, layer: &DeltaNet) -> Vec<Call> {
        let spec @ DeltaNetSpec { key_heads, value_heads, head_size, .. } = layer.spec;
        let call = |kernel, label| {
            self.call(kernel, THREADS)
                .labelled(label)
                .number("KEY_HEADS", key_heads)
                .number("VALUE_HEADS", value_heads)
                .number("HEAD_SIZE", head_size)
                .flag("CYCLES_KEY_HEADS", spec.cycles_key_heads)
                .number("TAPS", spec.taps)
                .number("STATE_FLOATS", spec.state_floats())
                .bind("projected", &layer.projected.rows)
                .param("projected_pitch", layer.projected.pitch)
                .bind("convolved", &layer.convolved.rows)
                .param("convolved_pitch", layer.convolved.pitch)
                .bind("states", &layer.states)
                .bind("out", &layer.out)
        };
        let in_tiles = |call: Call| {
            call.number("THREADS", TILE_THREADS)
                .number("TILE", TILE)
                .number("QUARTER_CHUNKS", head_size / 16)
                .number("COEFFICIENT_CHUNKS", COEFFICIENT_CHUNKS)
                .number("WORKGROUP_BYTES", TILE_BYTES)
        };
        let mut calls = vec![
            call("delta_convolve", "convolution")
                .bind("convolution", &layer.vectors.convolution)
                .bind("decay", &layer.vectors.decay)
                .param("length_epsilon", DeltaNetSpec::LENGTH_EPSILON.to_bits() as usize)
                .grid(2 * key_heads + value_heads, Height::PerTokens(1)),
        ];
        if self.takes_chunked_form(spec) {
            calls.push(in_tiles(call("delta_solve", "delta solve")).grid(value_heads, Height::PerTile(TILE)));
            let advance = in_tiles(call("delta_chunked", "delta rule"));
            let advance = advance.grid(spec.value_width() / TILE, Height::PerSegments(1));
            calls.push(Call { equivalent_bytes: STATE_COST * spec.matrix_floats(), ..advance });
        } else {
            let advance = call("delta_rule", "delta rule").number("TEAM", TEAM);
            let advance = advance.number("STEPS", head_size.div_ceil(4 * TEAM));
            calls.push(advance.grid(spec.value_width() * TEAM / THREADS, Height::PerSegments(1)));
        }
        calls.push(
            call("delta_gate", "delta gate")
                .flag("SIGMOID_GATE", spec.has_sigmoid_gate)
                .bind("norm_weights", &layer.vectors.norm)
                .param("epsilon", layer.epsilon.to_bits() as usize)
                .grid(value_heads, Height::PerTokens(1)),
        );
        calls
    }

    /// Decoded rows each have a segment to themselves, and so gain nothing from tiles.
    fn takes_chunked_form(&self, DeltaNetSpec { head_size, .. }: DeltaNetSpec) -> bool {
        let fits = head_size <= LARGEST_TILED_HEAD && self.tuning.workgroup_bytes >= TILE_BYTES;
        self.tokens.most() > MAX_SEGMENTS && head_size.is_multiple_of(TILE) && fits
    }
}
