//! Ranks a token's neurons by their sketches, and picks the best.

use super::epilogue::with_activation;
use super::{FULL_WORKGROUP, GpuRows, Input, Kernels, Mask};
use crate::cpu::KEY_BITS;
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::DenseSpec;
use crate::model::sketch::{rotation_columns, sign_words};

/// The most threads that share two neurons.
const TEAM: usize = 32;

/// A layer's buffers between its input and its mask.
pub(crate) struct Sketching {
    pub hidden_size: usize,
    pub spec: DenseSpec,
    pub rotated: Binding,
    pub scores: Binding,
}

impl Kernels<'_> {
    pub(crate) fn sketch_input(&self, input: &Input, shifts_and_scales: &Binding, work: &Sketching) -> Call {
        let width = work.hidden_size;
        let call = input.bind(self.call("sketch_input", rotation_columns(width)), width).number("WIDTH", width);
        call.flag("HALVES", self.tokens.is_many() && self.tuning.has_half_inputs())
            .bind("shifts_and_scales", shifts_and_scales)
            .bind("rotated", &work.rotated)
            .grid(width / rotation_columns(width), Height::PerTokens(1))
    }

    /// Scores the neurons of `records`, from `first_neuron` on.
    pub(crate) fn sketch_scores(&self, records: &GpuRows, first_neuron: usize, work: &Sketching) -> Call {
        let (width, DenseSpec { ffn_size: neurons, activation }) = (work.hidden_size, work.spec);
        let (chunks, rows) = (sign_words(width) / 4, records.layout.rows);
        let team = chunks.next_power_of_two().clamp(2, TEAM);
        let call = with_activation(self.call("sketch_scores", FULL_WORKGROUP), activation)
            .number("WIDTH", width)
            .number("NEURONS", neurons)
            .number("SIGN_CHUNKS", chunks)
            .number("RECORD_CHUNKS", records.layout.stride / 16)
            .number("TEAM", team)
            .bind("records", &records.place)
            .bind("rotated", &work.rotated)
            .bind("scores", &work.scores)
            .param("first_neuron", first_neuron)
            .param("rows", rows)
            .grid(rows.div_ceil(2 * FULL_WORKGROUP / team), Height::PerTokens(1));
        Call { weight_bytes: records.place.bytes, ..call }
    }

    /// Writes the mask by a layer's choice. With no `scores` it only adds the neurons that always run.
    pub(crate) fn pick(&self, scores: Option<&Binding>, choices: &Binding, layer: usize, mask: &Mask) -> Call {
        let call = self.call("pick", FULL_WORKGROUP).number("NEURONS", mask.pitch).number("DIGIT_BITS", KEY_BITS / 2);
        let call = call.bind("choices", choices).param("layer", layer).bind("mask", &mask.bits);
        let call = call.bind_if_any("SCORED", "scores", scores);
        call.grid(1, Height::PerTokens(1))
    }
}
