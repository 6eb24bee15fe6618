//! Turns rows of activations into the input of a product.

use super::{FULL_WORKGROUP, Kernels, Tokens};
use crate::format::block::GROUP;
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::{Norm, NormSpec};
use crate::plan::PITCH;

/// What a token's largest value becomes in f16. It is high, to keep the small ones out of the subnormals.
const HALF_TARGET: usize = 16384;
/// The same where 32 products are summed in f16. They overflow only if their weights' sizes add up to more than 511.
const LOW_HALF_TARGET: usize = 128;

/// Activations in the forms that the products read.
#[derive(Clone)]
pub(crate) struct Input {
    /// It has room for f32. A GEMM's f16 take its first half, and any bytes lie in the second.
    pub values: Binding,
    /// This and `quants` hold only the few tokens that GEMVs take.
    pub planes: Binding,
    pub quants: Binding,
    pub scales: Binding,
}

impl Input {
    pub(super) fn bind(&self, call: Call, columns: usize) -> Call {
        let call = call.bind("input", &self.values).bind("input_planes", &self.planes);
        let call = call.bind("input_quants", &self.quants).param("first_quant", self.values.bytes / 2 / 16);
        call.bind("input_scales", &self.scales).param("input_pitch", columns.next_multiple_of(PITCH))
    }

    /// Makes a `call` leave its so many `columns` here for GEMVs, by `lib/store_input.wgsl`.
    pub(super) fn stored_by(&self, call: Call, columns: usize) -> Call {
        self.bind(call, columns).flag("GEMV_INPUT", true).param("groups", columns.div_ceil(GROUP))
    }
}

/// A row of floats for each token.
#[derive(Clone)]
pub(crate) struct FloatRows {
    pub rows: Binding,
    pub columns: usize,
    /// Floats from row to row; a multiple of 4.
    pub pitch: usize,
}

pub(crate) enum Transform {
    None,
    Relu,
    Silu,
    /// Any biases follow the weights.
    Norm {
        norm: NormSpec,
        weights: Binding,
    },
}

impl Kernels<'_> {
    pub(crate) fn make_input(&self, source: &FloatRows, transform: &Transform, input: &Input) -> Call {
        if self.tokens.is_many() {
            let target = if self.tuning.sums_in_halves() { LOW_HALF_TARGET } else { HALF_TARGET };
            let call = self.call("gemm_input", FULL_WORKGROUP).flag("HALVES", self.tuning.has_half_inputs());
            let call = call.number("HALF_TARGET", target).flag("BYTES", self.tuning.has_byte_inputs());
            return input.bind(read(call, source, transform), source.columns).grid(1, Height::PerTokens(1));
        }
        let is_of_outputs = matches!(self.tokens, Tokens::Outputs(_));
        read(self.gemv_input(source.columns, input).flag("OUTPUT_ROWS", is_of_outputs), source, transform)
    }

    /// Adds `bias` to each token's row.
    pub(crate) fn add_bias(&self, rows: &FloatRows, bias: &Binding) -> Call {
        let call = self.call("add_bias", FULL_WORKGROUP).bind("out", &rows.rows).bind("biases", bias);
        let call = call.param("out_pitch", rows.pitch).param("columns", rows.columns).labelled("bias");
        call.grid(rows.columns.div_ceil(4 * FULL_WORKGROUP), Height::PerTokens(1))
    }

    pub(super) fn gemv_input(&self, columns: usize, input: &Input) -> Call {
        let groups = columns.div_ceil(GROUP);
        let call = input.bind(self.call("gemv_input", FULL_WORKGROUP), columns).param("groups", groups);
        call.grid((8 * groups).div_ceil(FULL_WORKGROUP), self.tokens.height(1))
    }
}

fn read(call: Call, source: &FloatRows, transform: &Transform) -> Call {
    let call = call.bind("source", &source.rows).param("source_pitch", source.pitch).param("columns", source.columns);
    match transform {
        Transform::None => call.labelled("input"),
        Transform::Relu => call.flag("RELU", true).labelled("input"),
        Transform::Silu => call.flag("SILU", true).labelled("input"),
        Transform::Norm { norm, weights } => {
            let call = call.flag("RMS_NORM", norm.kind == Norm::Rms).flag("LAYER_NORM", norm.kind == Norm::Layer);
            let call =
                call.number("ROW_STEPS", source.columns.div_ceil(4 * FULL_WORKGROUP)).bind("norm_weights", weights);
            call.param("epsilon", norm.epsilon.to_bits() as usize).labelled("norm")
        }
    }
}
