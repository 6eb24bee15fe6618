//! A dispatch as plain data, before anything is compiled or bound.

use std::collections::BTreeMap;

use super::Binding;
use super::extent::{Amount, Height};
use super::shader::{Define, Variant};
use crate::format::block::Codebook;

#[derive(Clone)]
pub(crate) enum Command {
    Call(Call),
    Copy {
        from: Binding,
        to: Binding,
        amount: Amount,
    },
    Clear(Binding),
    /// Lets the host verify that all commands so far have run. It follows a copy, and ends its command list.
    ReportCount,
}

/// One dispatch of a kernel. Its shader takes the bindings and parameters that it declares, and ignores the rest.
#[derive(Clone)]
pub(crate) struct Call {
    pub(super) variant: Variant,
    pub(super) bindings: BTreeMap<&'static str, Binding>,
    pub(super) params: BTreeMap<&'static str, u32>,
    /// The codebook of the weights, which the device binds when the call is linked.
    pub(super) codebook: Option<Codebook>,
    pub(super) grid: (usize, Height),
    /// The workgroups along the grid's z.
    pub(super) depth: usize,
    /// Whether the call and the next one run at once, with no barrier between them.
    pub(super) runs_beside_next: bool,
    /// The name under which a profile lists the call.
    pub label: &'static str,
    /// The bytes of weights that the call reads, or 0 if that depends on the token.
    pub weight_bytes: usize,
    /// For a long call that reads no weights: the bytes of a GEMM that takes as long, and so can hide as long an upload.
    pub equivalent_bytes: usize,
}

impl Call {
    pub(super) fn new(kernel: &'static str) -> Self {
        Self {
            variant: Variant { kernel, defines: BTreeMap::new() },
            bindings: BTreeMap::new(),
            params: BTreeMap::new(),
            codebook: None,
            grid: (1, Height::Fixed(1)),
            depth: 1,
            runs_beside_next: false,
            label: kernel,
            weight_bytes: 0,
            equivalent_bytes: 0,
        }
    }

    pub(crate) fn labelled(self, label: &'static str) -> Self {
        Self { label, ..self }
    }

    pub(crate) fn beside_next(self) -> Self {
        Self { runs_beside_next: true, ..self }
    }

    pub(super) fn flag(mut self, name: &'static str, set: bool) -> Self {
        if set {
            self.variant.defines.insert(name, Define::Flag);
        }
        self
    }

    pub(super) fn number(mut self, name: &'static str, value: usize) -> Self {
        self.variant.defines.insert(name, Define::Number(value as u32));
        self
    }

    pub(super) fn name(mut self, name: &'static str, value: &str) -> Self {
        self.variant.defines.insert(name, Define::Name(value.into()));
        self
    }

    pub(super) fn bind(mut self, name: &'static str, binding: &Binding) -> Self {
        self.bindings.insert(name, binding.clone());
        self
    }

    /// Sets `flag` and binds `name`, if there is a binding.
    pub(super) fn bind_if_any(self, flag: &'static str, name: &'static str, binding: Option<&Binding>) -> Self {
        match binding {
            Some(binding) => self.flag(flag, true).bind(name, binding),
            None => self,
        }
    }

    pub(super) fn param(mut self, name: &'static str, value: usize) -> Self {
        self.params.insert(name, value as u32);
        self
    }

    pub(super) fn float_param(self, name: &'static str, value: f32) -> Self {
        self.param(name, value.to_bits() as usize)
    }

    pub(super) fn grid(self, width: usize, height: Height) -> Self {
        Self { grid: (width, height), ..self }
    }
}

impl From<Call> for Command {
    fn from(call: Call) -> Self {
        Self::Call(call)
    }
}
