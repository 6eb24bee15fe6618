//! Chooses the kernel and the tile of a product for many tokens.

use super::GpuRows;
use crate::format::block::{Format, GROUP};
use crate::gpu::extent::Height;
use crate::gpu::kernels::Kernels;
use crate::gpu::{Call, Tuning};
use crate::plan::PITCH;

/// The subgroups in a workgroup of `gemm_cooperative`.
const SUBGROUPS: usize = 8;
/// The most tokens for which a GEMM on matrix units has narrow tiles.
pub(crate) const NARROW_TOKENS: usize = 128;
/// The most tokens for which it has the narrowest, and for which attention is split over the context as in decoding.
pub(crate) const NARROWEST_TOKENS: usize = 32;

/// The tokens in a tile with no matrix units, and the blocks into which an expert's GEMM cuts them.
const TILE_TOKENS: usize = 64;
const BLOCKS: usize = 4;

impl Kernels<'_> {
    /// A product with so many `outputs`. With `by_neuron` a stored row is an inner index, and otherwise an output.
    pub(super) fn gemm(&self, rows: &GpuRows, outputs: usize, by_neuron: bool) -> Call {
        let format = rows.layout.format;
        // Integers are summed only under one scale, and by neuron each inner index has its own.
        let call = if self.tuning.matrix_side > 0 {
            self.cooperative_gemm(format, outputs)
        } else if self.tuning.has_byte_inputs() && format.is_quantised() && !by_neuron {
            self.integer_gemm(format, outputs)
        } else {
            self.float_gemm(format, outputs)
        };
        call.flag("BY_NEURON", by_neuron).flag("QUANTISED", format.is_quantised()).param("groups", rows.groups())
    }

    fn integer_gemm(&self, format: Format, outputs: usize) -> Call {
        // A step has two groups of each output and token, and a group takes three chunks with its factors.
        const STEP_CHUNKS: usize = 6;
        let (call, threads) = self.by_threads("gemm_integer", outputs, 4);
        self.decoding(call, format, 16 * STEP_CHUNKS * (self.tuning.tile_outputs + TILE_TOKENS))
            .number("WEIGHT_LOADS", (2 * self.tuning.tile_outputs).div_ceil(threads))
            .number("INPUT_LOADS", (STEP_CHUNKS * TILE_TOKENS).div_ceil(threads))
    }

    fn float_gemm(&self, format: Format, outputs: usize) -> Call {
        let value_bytes = if self.tuning.sums_in_halves() { 2 } else { 4 };
        let (call, threads) = self.by_threads("gemm_tiled", outputs, 8);
        self.decoding(call, format, GROUP * value_bytes * (self.tuning.tile_outputs + TILE_TOKENS))
            .flag("HALF_INPUTS", self.tuning.has_half_inputs())
            .flag("HALF_PRODUCTS", self.tuning.sums_in_halves())
            .number("CHUNK_VALUES", 16 / value_bytes)
            .number("INPUT_LOADS", (TILE_TOKENS * GROUP * value_bytes / 16).div_ceil(threads))
    }

    /// A call of a `kernel` that is built on `lib/thread_tile.wgsl`, and the threads of its workgroup.
    fn by_threads(&self, kernel: &'static str, outputs: usize, thread_outputs: usize) -> (Call, usize) {
        let Tuning { tile_outputs, thread_tokens, .. } = *self.tuning;
        let threads = tile_outputs * TILE_TOKENS / (thread_outputs * thread_tokens);
        let call = self
            .call(kernel, threads)
            .number("ACROSS", tile_outputs / thread_outputs)
            .number("THREAD_PAIRS", thread_outputs / 2)
            .number("THREAD_TOKENS", thread_tokens)
            .number("BLOCKS", BLOCKS)
            .number("BLOCK_TOKENS", thread_tokens / BLOCKS);
        (call.grid(outputs.div_ceil(tile_outputs), Height::PerTokens(TILE_TOKENS)), threads)
    }

    fn cooperative_gemm(&self, format: Format, outputs: usize) -> Call {
        let (side, threads) = (self.tuning.matrix_side, SUBGROUPS * self.tuning.subgroup_width);
        // A narrower tile has fewer matrices, so several subgroups share each, and a step is longer. None is narrower than a group.
        let (tile, inner, inner_parts) = match self.tokens.most() {
            ..=NARROWEST_TOKENS if 2 * side >= GROUP => (2 * side, 4 * PITCH, 8),
            ..=NARROW_TOKENS => (4 * side, 2 * PITCH, 4),
            _ => (8 * side, PITCH, 1),
        };
        let columns = (tile / side).min(4);
        // Two tiles of f16 with eight spare in each row, and a matrix of f32 for each subgroup.
        let own_bytes = 2 * (2 * tile * inner + 8 * tile + 8 * tile.max(inner)) + 4 * SUBGROUPS * side * side;
        self.decoding(self.cooperative("gemm_cooperative", threads), format, own_bytes)
            .flag("PASSES_END", inner > PITCH)
            .number("SUBGROUPS", SUBGROUPS)
            .number("TILE", tile)
            .number("COLUMNS", columns)
            .number("MATRICES", 2 * columns)
            .number("INNER", inner)
            .number("INNER_PARTS", inner_parts)
            .number("INNER_SLICES", inner / side / inner_parts)
            .number("PAIR_STEPS", (side * side / 2).div_ceil(inner_parts * self.tuning.subgroup_width))
            .number("WEIGHT_LOADS", (tile * inner / GROUP).div_ceil(threads))
            .number("INPUT_LOADS", tile * inner / 8 / threads)
            .grid(outputs.div_ceil(tile), Height::PerTokens(tile))
    }

    pub(in crate::gpu::kernels) fn cooperative(&self, kernel: &'static str, threads: usize) -> Call {
        let side = self.tuning.matrix_side;
        let call = self.call(kernel, threads).number("SIDE", side).flag("SIDE_16", side == 16);
        call.number("SUBGROUP_WIDTH", self.tuning.subgroup_width)
            .number("TURNS", if self.tuning.may_double_width { 2 } else { 1 })
            .flag("WIDTH_VARIES", self.tuning.may_double_width)
    }
}
