//! The sums over listed neurons.

use bytemuck::{Pod, Zeroable};

use super::epilogue::with_activation;
use super::{Bias, Epilogue, FULL_WORKGROUP, FloatRows, GpuRows, Input, Kernels, List, Mask};
use crate::gpu::extent::Height;
use crate::gpu::{Binding, Call};
use crate::model::Activation;
use crate::plan::{RowLayout, runs_whole_neurons};

/// Neurons whose rows all lie in one place.
pub(crate) struct NeuronRows {
    pub place: Binding,
    pub gate: RowLayout,
    pub up: Option<RowLayout>,
    pub down: RowLayout,
}

impl NeuronRows {
    pub(crate) fn gate(&self) -> GpuRows {
        self.rows(self.gate)
    }

    pub(crate) fn up(&self) -> Option<GpuRows> {
        self.up.map(|up| self.rows(up))
    }

    fn rows(&self, layout: RowLayout) -> GpuRows {
        GpuRows { place: self.place.clone(), layout }
    }
}

/// What a list of neurons reads, and what it adds to.
pub(crate) struct NeuronWork {
    pub list: List,
    pub input: Input,
    pub activation: Activation,
    /// The gates' biases.
    pub bias: Bias,
    pub partials: Binding,
    /// Some [`NeuronCounts`], and the index of those that the calls add to.
    pub counters: Option<(Binding, usize)>,
}

/// What a lane's calls have counted, as `lib/counters.wgsl` adds it up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct NeuronCounts {
    /// The entries of all tokens' lists.
    pub listed: u32,
    /// The gate rows that were read from the lane's tier.
    pub gates_read: u32,
    /// The neurons whose other rows were read too.
    pub rests_read: u32,
    /// The neurons that several tokens wanted.
    pub common: u32,
}

impl NeuronWork {
    pub(super) fn bind(&self, call: Call, rows: &GpuRows) -> Call {
        let call = self.list.bind(rows.bind(call)).number("GROUPS", rows.groups()).bind("partials", &self.partials);
        match &self.counters {
            Some((counters, index)) => call
                .flag("COUNTED", true)
                .bind("counters", counters)
                .param("counter_word", index * size_of::<NeuronCounts>() / 4),
            None => call,
        }
    }
}

impl Kernels<'_> {
    /// Runs each token's listed neurons, with a call for each of gate, up and down that they have. With a ReLU,
    /// only those that fire have their up and down rows read.
    pub(crate) fn listed_neurons(&self, rows: &NeuronRows, work: &NeuronWork, hidden: &FloatRows) -> [Option<Call>; 3] {
        let epilogue =
            if rows.up.is_some() { Epilogue::Store(hidden) } else { Epilogue::Activate(hidden, work.activation, None) };
        let [_, up, down] = self.after_gates(rows.up().as_ref(), &rows.rows(rows.down), work, hidden);
        [Some(work.bias.add_to(self.listed_gemv(&rows.gate(), &work.list, &work.input, epilogue, false))), up, down]
    }

    /// The rest of `listed_neurons`, once `hidden` holds the gates. With no `up`, they must be activated already.
    pub(crate) fn after_gates(
        &self,
        up: Option<&GpuRows>,
        down: &GpuRows,
        work: &NeuronWork,
        hidden: &FloatRows,
    ) -> [Option<Call>; 3] {
        let (epilogue, relu) = (Epilogue::Gated(hidden, work.activation, None), work.activation.is_relu());
        let groups = self.tuning.sum_groups;
        let sums = self.call("gemv_transposed", FULL_WORKGROUP).grid(down.groups().div_ceil(groups), Height::Fixed(1));
        let sums = self.decoding(sums, down.layout.format, 4 * 16 * FULL_WORKGROUP);
        let sums = work.bind(sums, down).number("WORKGROUP_GROUPS", groups);
        let sums = sums.bind("hidden", &hidden.rows).param("hidden_pitch", hidden.pitch);
        [
            None,
            up.map(|up| self.listed_gemv(up, &work.list, &work.input, epilogue, relu)),
            Some(Call { depth: self.tuning.sum_slices, ..sums }),
        ]
    }

    /// Whether `whole_neurons` can run neurons with these rows.
    pub(crate) fn takes_whole(&self, gate: RowLayout, up: Option<RowLayout>, down: RowLayout) -> bool {
        runs_whole_neurons(gate, up, down, self.tuning.workgroup_bytes)
    }

    /// As `listed_neurons` in one call of few workgroups, so that it keeps the bus full and another can run beside it.
    pub(crate) fn whole_neurons(&self, rows: &NeuronRows, work: &NeuronWork) -> Call {
        let (gate, later_rows) = (&rows.gate(), 1 + rows.up.iter().len());
        let (threads, chunks) =
            (gate.groups().next_power_of_two().clamp(64, FULL_WORKGROUP), gate.layout.row_bytes() / 16);
        let call = work.bias.add_to(with_activation(self.call("neurons", threads), work.activation));
        let call = self.decoding(call, gate.layout.format, 16 * ((1 + later_rows) * chunks + threads));
        work.input
            .bind(work.bind(call, gate), gate.layout.columns)
            .flag("INTEGER_DOT", self.uses_integers(gate))
            .flag("HAS_UP", rows.up.is_some())
            .number("ROW_CHUNKS", chunks)
            .number("OWN_GROUPS", gate.groups().div_ceil(threads))
            .number("HELD_CHUNKS", (1 + later_rows) * chunks)
            .number("GATE_LOADS", chunks.div_ceil(threads))
            .number("REST_LOADS", (later_rows * chunks).div_ceil(threads))
            .grid(self.tuning.sum_slices, Height::PerTokens(1))
    }

    /// Has a `call` of `whole_neurons` read the gate rows of its first so many `neurons` from `gates`, where they lie side by side.
    pub(crate) fn with_hot_gates(&self, call: Call, gates: &Binding, neurons: usize) -> Call {
        call.flag("HOT_GATES", true).bind("hot_gates", gates).param("hot_gate_rows", neurons)
    }

    /// Adds what the lanes have summed to `residual`, and clears the `partials`, of which there are at most two.
    pub(crate) fn sum_lanes(
        &self,
        residual: &Binding,
        width: usize,
        partials: &[Binding],
        cpu_sum: Option<&Binding>,
    ) -> Call {
        const COLUMNS: usize = 16;
        let mut call = self.call("sum_lanes", FULL_WORKGROUP).bind("residual", residual).param("chunks", width / 4);
        for (partials, (flag, name)) in partials.iter().zip([("FIRST", "first"), ("SECOND", "second")]) {
            call = call.flag(flag, true).bind(name, partials);
        }
        let call = call.bind_if_any("CPU_LANE", "cpu_sum", cpu_sum);
        let slices = self.tuning.sum_slices;
        let call = call.number("SLICES", slices).number("STEPS", slices.div_ceil(FULL_WORKGROUP / COLUMNS));
        call.number("COLUMNS", COLUMNS).grid(width.div_ceil(4 * COLUMNS), Height::PerTokens(1))
    }

    /// Adds the squares of `hidden` to a layer's energies: those that the mask selects, and all.
    pub(crate) fn energy(&self, hidden: &FloatRows, mask: &Mask, energies: &Binding, layer: usize) -> Call {
        let call =
            mask.bind(self.call("energy", FULL_WORKGROUP)).bind("hidden", &hidden.rows).bind("energies", energies);
        call.param("hidden_pitch", hidden.pitch).param("neurons", hidden.columns).param("layer", layer)
    }
}
