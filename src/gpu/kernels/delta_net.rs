//! The gated delta rule. A few rows run one after another, and a prompt runs in the chunked form.

use super::recurrent::TEAM;
use super::{Kernels, Recurrent};
use crate::gpu::Call;
use crate::gpu::extent::Height;
use crate::model::{DeltaNetSpec, MAX_HEAD_SIZE};
use crate::plan::MAX_SEGMENTS;

/// A thread for each four values of the largest head.
const THREADS: usize = MAX_HEAD_SIZE / 4;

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
pub(super) fn convolved_width(spec: DeltaNetSpec) -> usize {
    spec.qkv_width() + 4 * (1 + COEFFICIENT_CHUNKS) * spec.value_heads
}

impl Kernels<'_> {
    pub(super) fn delta_net(&self, spec: DeltaNetSpec, layer: &Recurrent) -> Vec<Call> {
        let DeltaNetSpec { key_heads, value_heads, head_size, .. } = spec;
        let call = |kernel, label| {
            layer
                .bind(self.call(kernel, THREADS))
                .labelled(label)
                .number("KEY_HEADS", key_heads)
                .number("VALUE_HEADS", value_heads)
                .number("HEAD_SIZE", head_size)
                .flag("CYCLES_KEY_HEADS", spec.cycles_key_heads)
                .number("TAPS", spec.taps)
                .number("CHANNELS", spec.qkv_width())
                .number("MATRIX_FLOATS", spec.matrix_floats())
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
