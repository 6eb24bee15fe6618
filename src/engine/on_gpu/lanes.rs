//! Records a feed-forward layer: select, split among the lanes, run, and sum in a fixed order.

use super::program::{Listed, Stage, Tallied};
use super::record::Recorder;
use crate::gpu::kernels::{Finish, GpuRows, List, Mask, Transform};
use crate::gpu::{Binding, Command};
use crate::plan::{Lane, Share, Side, Units, WHOLE_SHARE, Work};

/// A staged list is cut into at least this many slices, so that one uploads while the next is gathered.
const LEAST_SLICES: u32 = 4;

/// Where the list of each of a layer's units starts, in words. The last come first, so the cold lists lead.
pub(super) fn list_start(all_units: &[Units], index: usize) -> usize {
    all_units[index + 1..].iter().map(|units| 1 + units.neurons()).sum()
}

/// For a profile: gate, up and down.
fn labels(lane: Option<Lane>) -> [&'static str; 3] {
    match lane {
        None => ["gate", "up", "down"],
        Some(Lane::Direct) => ["direct gate", "direct up", "direct down"],
        Some(_) => ["staged gate", "staged up", "staged down"],
    }
}

fn rows_at(place: &Binding, units: &Units) -> [GpuRows; 3] {
    [units.gate, units.up, units.down].map(|layout| GpuRows { place: place.clone(), layout })
}

impl Recorder<'_> {
    /// For many tokens nearly every neuron fires, so all are brought to the GPU, once.
    pub(super) fn stream_units(&mut self, all_units: &[Units], selected: bool) {
        for run in self.runs(all_units) {
            let place = self.fetch(run.place, false);
            let mask = selected.then(|| self.mask(run.first_neuron));
            self.run_whole(&run, &place, mask.as_ref(), None);
        }
    }

    /// Units in parts that each fit a slot, if they need one.
    fn runs(&self, all_units: &[Units]) -> Vec<Units> {
        all_units.iter().flat_map(|it| it.runs(if it.is_hot() { usize::MAX } else { self.slot_bytes() })).collect()
    }

    /// Leaves every neuron's activation in the hidden buffer.
    fn activate(&mut self, units: &Units, place: &Binding, mask: Option<&Mask>, lane: Option<Lane>) {
        let ([gate, up, _], [gate_label, up_label, _]) = (rows_at(place, units), labels(lane));
        let (input, hidden, activation) = (self.stream(), self.hidden(units.neurons()), self.description.activation);
        if mask.is_none() && units.gate.format == units.up.format {
            let call = self.kernels.paired_product(&gate, units.up.start, &input, Finish::Glu(&hidden, activation));
            self.tape.push(call.labelled(if lane == Some(Lane::Direct) {
                "direct gate and up"
            } else {
                "gate and up"
            }));
        } else {
            self.tape.push(self.kernels.product(&gate, &input, Finish::Store(&hidden), 0).labelled(gate_label));
            let finish = Finish::Gated(&hidden, activation, mask);
            self.tape.push(self.kernels.product(&up, &input, finish, 0).labelled(up_label));
        }
    }

    /// Reads every row of `units`, and adds their output to the residual stream.
    fn run_whole(&mut self, units: &Units, place: &Binding, mask: Option<&Mask>, lane: Option<Lane>) {
        self.activate(units, place, mask, lane);
        let (input, residual) = (self.buffers.input(Side::Hidden), self.residual());
        self.tape.push(self.kernels.prepare(&self.hidden(units.neurons()), &Transform::None, &input));
        let down = GpuRows { place: place.clone(), layout: units.down };
        let call = if units.by_neuron {
            self.kernels.summed_rows(&down, &input, Finish::Add(&residual))
        } else {
            self.kernels.product(&down, &input, Finish::Add(&residual), 0)
        };
        self.tape.push(call.labelled(labels(lane)[2]));
    }

    /// For one token. The host is told what it needs first, so that all lanes start together.
    pub(super) fn share_among_lanes(&mut self, layer: usize, all_units: &[Units], selected: bool) {
        let listed = all_units.iter().any(|units| units.by_neuron);
        let uses = |lane| all_units.iter().any(|units| units.uses(lane));
        let waits = uses(Lane::Cpu) || (listed && uses(Lane::Staged));
        let first_cold = all_units.iter().position(|units| !units.is_hot()).unwrap_or(all_units.len());
        let cold_words = if listed { all_units[first_cold..].iter().map(|units| 1 + units.neurons()).sum() } else { 0 };

        self.list(all_units, first_cold..all_units.len(), selected);
        if waits {
            self.post_to_host(cold_words);
        }
        self.list(all_units, 0..first_cold, selected);
        self.run_lane(layer, all_units, None);
        self.run_lane(layer, all_units, Some(Lane::Direct));
        if waits {
            self.tape.on_host(Stage::Await { words: cold_words });
        }
        self.run_lane(layer, all_units, Some(Lane::Staged));

        let cpu_sum = uses(Lane::Cpu).then(|| self.buffers.get(Work::CpuSum));
        if let Some(to) = cpu_sum.clone() {
            self.tape.on_host(Stage::CpuLane { layer });
            self.tape.push(Command::Copy { from: self.buffers.get(Work::SumInbox), to, per_token: None });
            self.tape.uses(Work::SumInbox);
        }
        let partials = listed.then(|| self.buffers.get(Work::Partials));
        if partials.is_some() || cpu_sum.is_some() {
            let residual = self.residual();
            self.tape.push(self.kernels.sum_lanes(
                &residual.rows,
                residual.columns,
                partials.as_ref(),
                cpu_sum.as_ref(),
            ));
        }
        if self.audit && selected {
            self.audit(layer, all_units);
        }
    }

    fn list(&mut self, all_units: &[Units], indices: std::ops::Range<usize>, selected: bool) {
        for index in indices.filter(|&index| all_units[index].by_neuron) {
            let (units, lists) = (&all_units[index], self.buffers.get(Work::Lists));
            let mask = selected.then(|| self.mask(units.first_neuron));
            self.tape.push(self.kernels.compact(mask.as_ref(), units.neurons(), &lists, list_start(all_units, index)));
        }
    }

    /// Ends the submission with the layer's input, and the first `words` of its lists, in the host's hands.
    fn post_to_host(&mut self, words: usize) {
        let (outbox, row) = (self.buffers.get(Work::LaneOutbox), 4 * self.description.width);
        for (from, offset, bytes) in [(self.stream().values, 0, row), (self.buffers.get(Work::Lists), row, 4 * words)] {
            if bytes > 0 {
                let (from, to) = (from.slice(0, bytes), outbox.slice(offset, bytes));
                self.tape.push(Command::Copy { from, to, per_token: None });
            }
        }
        self.tape.uses(Work::LaneOutbox);
        self.tape.submit();
    }

    /// A GPU lane's share of a layer, or with `None` its hot units.
    fn run_lane(&mut self, layer: usize, all_units: &[Units], lane: Option<Lane>) {
        for (index, units) in all_units.iter().enumerate() {
            let parts = match units.shares.iter().find(|share| Some(share.lane) == lane) {
                Some(Share { parts, .. }) => parts.clone(),
                None if lane.is_none() && units.is_hot() => 0..WHOLE_SHARE,
                None => continue,
            };
            let staged = lane == Some(Lane::Staged);
            if !units.by_neuron {
                let place = self.fetch(units.place, staged);
                self.run_whole(units, &place, None, lane);
                continue;
            }

            self.tape.tallied.push(Tallied { layer, units: index, lane });
            let (lists, start) = (self.buffers.get(Work::Lists), list_start(all_units, index));
            if !staged {
                let place = self.fetch(units.place, false);
                self.run_listed(units, &place, &List { lists, start, parts, gathered: false }, lane);
                continue;
            }
            // A slice must fit the slot even if every neuron is selected, and rounding may add one.
            let neuron_bytes = units.gate.stride;
            let fitting = (self.slot_bytes() / neuron_bytes - 1) * WHOLE_SHARE as usize / units.neurons();
            let step = fitting.clamp(1, (WHOLE_SHARE / LEAST_SLICES) as usize);
            for begin in parts.clone().step_by(step) {
                let parts = begin..parts.end.min(begin + step as u32);
                let slot = self.buffers.get(Work::Slot(self.tape.next_slot()));
                self.tape.fill(units.place, Some(Listed { start, parts: parts.clone(), neuron_bytes }));
                self.run_listed(units, &slot, &List { lists: lists.clone(), start, parts, gathered: true }, lane);
            }
        }
    }

    fn run_listed(&mut self, units: &Units, place: &Binding, list: &List, lane: Option<Lane>) {
        let (hidden, partials) = (self.hidden(units.neurons()), self.buffers.get(Work::Partials));
        let tally = (&self.buffers.get(Work::Tally), 2 * (self.tape.tallied.len() - 1));
        let (rows, activation) = (rows_at(place, units), self.description.activation);
        let calls = self.kernels.listed_neurons(&rows, list, &self.stream(), activation, (&hidden, &partials), tally);
        for (call, label) in calls.into_iter().zip(labels(lane)) {
            self.tape.push(call.labelled(label));
        }
    }

    /// Computes every neuron, only to weigh the selected ones against all.
    fn audit(&mut self, layer: usize, all_units: &[Units]) {
        for run in self.runs(all_units) {
            let place = self.fetch(run.place, false);
            self.activate(&run, &place, None, None);
            let (hidden, energies) = (self.buffers.get(Work::Hidden), self.buffers.get(Work::Energies));
            self.tape.push(self.kernels.energy(&hidden, run.neurons(), &self.mask(run.first_neuron), &energies, layer));
        }
    }
}
