//! What a product does with its results, in the same dispatch.

use super::{Attention, FloatRows, Mask};
use crate::gpu::{Binding, Call};
use crate::model::Activation;

#[derive(Clone, Copy)]
pub(crate) enum Epilogue<'a> {
    Store(&'a FloatRows),
    Add(&'a FloatRows),
    /// Stores `cap tanh(result / cap)`.
    Capped(&'a FloatRows, f32),
    /// The rows are pairs of a gate and an up row.
    Glu(&'a FloatRows, Activation),
    /// The rows are the gates of neurons that have no up row. Those that the mask leaves out give 0.
    Activate(&'a FloatRows, Activation, Option<&'a Mask>),
    /// The rows are up rows, whose gates are in the output. Neurons that the mask leaves out give 0.
    Gated(&'a FloatRows, Activation, Option<&'a Mask>),
    Threshold(&'a Mask),
    /// The rows are those of Q, and of any K and V.
    Rope(&'a Attention),
}

impl Epilogue<'_> {
    /// `first_row` is where the call's rows begin among all the outputs.
    pub(super) fn apply(self, call: Call, first_row: usize) -> Call {
        // A GEMM on matrix units loads what these two read ahead of its results.
        let call = call.param("first_row", first_row).flag("HAS_OPERAND", matches!(self, Self::Add(_) | Self::Rope(_)));
        let into = |call: Call, name, out: &FloatRows| {
            call.name("EPILOGUE", name).bind("out", &out.rows).param("out_pitch", out.pitch)
        };
        match self {
            Self::Store(out) => into(call, "store", out),
            Self::Add(out) => into(call, "store", out).flag("ADD", true),
            Self::Capped(out, cap) => into(call, "store", out).flag("CAPPED", true).float_param("cap", cap),
            Self::Glu(out, activation) => with_activation(into(call, "glu", out), activation),
            Self::Activate(out, activation, mask) | Self::Gated(out, activation, mask) => {
                let name = if matches!(self, Self::Gated(..)) { "gated" } else { "activate" };
                let call = with_activation(into(call, name, out), activation);
                match mask {
                    Some(mask) => mask.bind(call),
                    None => call,
                }
            }
            Self::Threshold(mask) => {
                call.name("EPILOGUE", "threshold").bind("out", &mask.bits).param("out_pitch", mask.pitch)
            }
            Self::Rope(attention) => attention.bind_to_append(call).name("EPILOGUE", "rope"),
        }
    }
}

pub(super) fn with_activation(call: Call, activation: Activation) -> Call {
    match activation {
        Activation::Silu => call.flag("PLAIN_SILU", true),
        Activation::Gelu => call.flag("GELU", true),
        Activation::GeluTanh => call.flag("GELU_TANH", true),
        Activation::ClampedSilu { alpha, limit } => call
            .flag("CLAMPED_SILU", true)
            .float_param("activation_alpha", alpha)
            .float_param("activation_limit", limit),
        Activation::ReluSquared => call.flag("RELU_SQUARED", true),
        Activation::Relu => call.flag("RELU", true),
        Activation::ReluOnBoth => call.flag("RELU", true).flag("RELU_ON_UP", true),
    }
}

/// What is added to each row's result, if anything.
#[derive(Clone, Default)]
pub(crate) struct Bias {
    pub values: Option<Binding>,
    /// Where a call's rows begin among the values.
    pub first_row: usize,
}

impl Bias {
    /// It suits whole neurons, and products with any epilogue but `Threshold`.
    pub(crate) fn add_to(&self, call: Call) -> Call {
        match &self.values {
            Some(values) => call.flag("BIASED", true).bind("biases", values).param("first_bias", self.first_row),
            None => call,
        }
    }
}
