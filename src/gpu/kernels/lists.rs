//! Masks, and the lists of neurons that they become.

use super::{FULL_WORKGROUP, Kernels, NeuronRows, NeuronWork};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::plan::routes::ABSENT;
use crate::plan::{Parts, WHOLE_SHARE};

/// The address, in chunks of 16 bytes, at which kernels find the [`CommonNeurons`]. No binding is as large.
const COMMON_START: usize = 1 << 29;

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

/// A lane's part of each token's list of neurons.
#[derive(Clone)]
pub(crate) struct List {
    pub lists: Binding,
    /// The word that holds the length of the first token's list. The entries follow.
    pub start: usize,
    /// Words from token to token.
    pub pitch: usize,
    pub parts: Parts,
    /// The only token that has a list, if the staged lane has laid its neurons side by side.
    pub staged_token: Option<usize>,
    pub common: Option<CommonNeurons>,
}

/// Copies in VRAM of the neurons that several tokens want.
#[derive(Clone)]
pub(crate) struct CommonNeurons {
    /// It starts with a word for each of the `neurons`: its place among the copies, if it has one.
    pub buffer: Binding,
    pub neurons: usize,
}

impl CommonNeurons {
    /// How many neurons of so many `bytes` there is room for.
    pub(crate) fn capacity(&self, bytes: usize) -> usize {
        self.buffer.bytes.saturating_sub(16 * self.neurons.div_ceil(4)) / bytes
    }
}

impl List {
    /// All of one token's list, or of the first token's.
    pub(crate) fn whole(lists: Binding, start: usize) -> Self {
        Self { lists, start, pitch: 0, parts: Parts::WHOLE, staged_token: None, common: None }
    }

    /// Also gives the call's grid a row for each token that has a list.
    pub(super) fn bind(&self, call: Call) -> Call {
        let call = match &self.common {
            Some(CommonNeurons { buffer, neurons }) => call
                .flag("COMMON", true)
                .number("COMMON_START", COMMON_START)
                .number("ABSENT", ABSENT as usize)
                .bind("common_neurons", buffer)
                .param("place_chunks", neurons.div_ceil(4)),
            None => call,
        };
        let (width, height) = (call.grid.0, self.staged_token.map_or(Height::PerTokens(1), |_| Height::Fixed(1)));
        call.bind("lists", &self.lists)
            .flag("STAGED", self.staged_token.is_some())
            .number("WHOLE_SHARE", WHOLE_SHARE)
            .param("first_token", self.staged_token.unwrap_or(0))
            .param("list_start", self.start)
            .param("list_pitch", self.pitch)
            .param("share_begin", self.parts.begin)
            .param("share_end", self.parts.end)
            .param("share_lead", self.parts.lead)
            .grid(width, height)
    }
}

impl Kernels<'_> {
    /// Lists the neurons that each token's mask selects, or all, for one or two neighbouring ranges. Each is given as
    /// its length and the start of its list. A token's lists take `pitch` words.
    pub(crate) fn compact(
        &self,
        mask: Option<&Mask>,
        ranges: &[(usize, usize)],
        lists: &Binding,
        pitch: usize,
    ) -> Call {
        let mut call = self.call("compact", FULL_WORKGROUP).bind("lists", lists).param("list_pitch", pitch);
        for (&(neurons, start), names) in
            ranges.iter().cycle().zip([["neurons", "list_start"], ["next_neurons", "next_list_start"]])
        {
            call = call.param(names[0], neurons).param(names[1], start);
        }
        // A range may start anywhere in a word.
        let bits = ranges.iter().map(|(neurons, _)| neurons + 31).max().unwrap_or(0);
        let call = call.number("WORDS", FULL_WORKGROUP / 32).grid(bits.div_ceil(FULL_WORKGROUP), Height::PerTokens(1));
        let call = Call { depth: ranges.len(), ..call.param("first_neuron", 0) };
        match mask {
            Some(mask) => mask.bind(call),
            None => call,
        }
    }

    /// Fills the list's common neurons, if it has any. `work` must have counters, which start at zero.
    pub(crate) fn gather_common(&self, rows: &NeuronRows, work: &NeuronWork, mask: Option<&Mask>) -> Option<Call> {
        const NEURONS: usize = 16;
        let (common, neurons) = (work.list.common.as_ref()?, rows.gate.rows);
        let call = work.bind(self.call("gather_common", FULL_WORKGROUP), &rows.gate());
        let call = call.number("NEURONS", NEURONS).param("neurons", neurons);
        let call = call.param("capacity", common.capacity(rows.gate.stride)).labelled("common neurons");
        let call = call.grid(neurons.div_ceil(NEURONS), Height::Fixed(1));
        Some(match mask {
            Some(mask) => mask.bind(call),
            None => call,
        })
    }
}
