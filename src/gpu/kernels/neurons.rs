//! Masks, lists, and the sums over the neurons that they name.

use std::ops::Range;

use super::{FULL_WORKGROUP, Finish, GpuRows, Input, Kernels, Source};
use crate::gpu::call::Height;
use crate::gpu::{Binding, Call};
use crate::model::Activation;
use crate::plan::WHOLE_SHARE;

/// The predictor's choice: a bit for each token and neuron.
#[derive(Clone)]
pub(crate) struct Mask {
    pub bits: Binding,
    /// Bits from token to token.
    pub pitch: usize,
    /// The neuron that a call's first row belongs to.
    pub first_neuron: usize,
}

impl Mask {
    pub(super) fn bind(&self, call: Call) -> Call {
        let call = call.flag("MASKED", true).bind("mask", &self.bits);
        call.param("mask_pitch", self.pitch).param("first_neuron", self.first_neuron)
    }
}

/// A lane's part of a list of neurons.
#[derive(Clone)]
pub(crate) struct List {
    pub lists: Binding,
    /// The word that holds its length. The entries follow.
    pub start: usize,
    /// Of [`WHOLE_SHARE`].
    pub parts: Range<u32>,
    /// The listed neurons already lie side by side.
    pub gathered: bool,
}

impl List {
    pub(super) fn bind(&self, call: Call) -> Call {
        call.bind("lists", &self.lists)
            .flag("GATHERED", self.gathered)
            .number("WHOLE_SHARE", WHOLE_SHARE as usize)
            .param("list_start", self.start)
            .param("share_begin", self.parts.start as usize)
            .param("share_end", self.parts.end as usize)
    }
}

impl Kernels<'_> {
    /// Lists those of `neurons` that the mask selects, or all of them.
    pub(crate) fn compact(&self, mask: Option<&Mask>, neurons: usize, lists: &Binding, start: usize) -> Call {
        let call = self.call("compact", FULL_WORKGROUP).bind("lists", lists).param("list_start", start);
        mask.into_iter().fold(call.param("first_neuron", 0).param("neurons", neurons), |call, mask| mask.bind(call))
    }

    /// Runs the listed neurons for one token, adding to `partials`. Two words of the tally count the entries, and
    /// those that fired. With a ReLU, only they have their up and down rows read.
    pub(crate) fn listed_neurons(
        &self,
        [gate, up, down]: &[GpuRows; 3],
        list: &List,
        input: &Input,
        activation: Activation,
        (hidden, partials): (&Source, &Binding),
        tally: (&Binding, usize),
    ) -> [Call; 3] {
        [
            self.listed_product(gate, list, input, Finish::Store(hidden), false),
            self.listed_product(
                up,
                list,
                input,
                Finish::Gated(hidden, activation, None),
                activation == Activation::Relu,
            ),
            self.row_sums(down, list, &hidden.rows, partials, tally),
        ]
    }

    fn row_sums(
        &self,
        rows: &GpuRows,
        list: &List,
        hidden: &Binding,
        partials: &Binding,
        (tally, word): (&Binding, usize),
    ) -> Call {
        let workgroup_groups = self.tuning.sum_groups;
        list.bind(rows.bind(self.call("row_sums", FULL_WORKGROUP)))
            .number("GROUPS", rows.groups())
            .number("WORKGROUP_GROUPS", workgroup_groups)
            .bind("hidden", hidden)
            .bind("partials", partials)
            .bind("tally", tally)
            .param("tally_word", word)
            .grid(rows.groups().div_ceil(workgroup_groups), Height::Fixed(self.tuning.sum_slices))
    }

    /// Adds what the lanes have summed to `residual`, and clears `partials`.
    pub(crate) fn sum_lanes(
        &self,
        residual: &Binding,
        width: usize,
        partials: Option<&Binding>,
        cpu_sum: Option<&Binding>,
    ) -> Call {
        const THREADS: usize = 64;
        let mut call = self.call("sum_lanes", THREADS).bind("residual", residual).param("chunks", width / 4);
        if let Some(partials) = partials {
            call = call.number("SLICES", self.tuning.sum_slices).bind("partials", partials);
        }
        if let Some(cpu_sum) = cpu_sum {
            call = call.flag("CPU_LANE", true).bind("cpu_sum", cpu_sum);
        }
        call.grid(width.div_ceil(4 * THREADS), Height::Fixed(1))
    }

    /// Adds the squares of `hidden` to a layer's energies: those that the mask selects, and all.
    pub(crate) fn energy(
        &self,
        hidden: &Binding,
        neurons: usize,
        mask: &Mask,
        energies: &Binding,
        layer: usize,
    ) -> Call {
        let call = mask.bind(self.call("energy", FULL_WORKGROUP)).bind("hidden", hidden).bind("energies", energies);
        call.param("neurons", neurons).param("layer", layer)
    }
}
