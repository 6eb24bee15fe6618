//! Records the GPU's lanes for neurons that are stored by neuron, and so can be run from each token's list.
//!
//! A token has the same lists, shares and sums in any company. Only the reads are shared.

use super::ffn::{DenseBlock, labels, rows_at};
use super::graph::{Counted, Stage, accumulator};
use super::recorder::Recorder;
use crate::gpu::kernels::{Bias, CommonNeurons, FloatRows, GpuRows, List, NeuronCounts, NeuronWork, Tokens};
use crate::gpu::{Amount, Call, Command, Exchange};
use crate::lanes::FiredSlice;
use crate::plan::{Accumulator, BufferId, InputSlot, Lane, MAX_SLICES, Parts, Units, Workspace, WorkspaceShape};

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { weights, layout, segments, .. }: &WorkspaceShape) {
    let row_bytes = 4 * weights.config.hidden_size;
    let lists = layout.units().map(|units| units.shares.len().max(1)).sum::<usize>();
    for accumulator in [Accumulator::Hot, Accumulator::Cold] {
        workspace.need(BufferId::Counters(accumulator), lists * size_of::<NeuronCounts>());
    }
    let layers = layout.layers.iter().enumerate();
    for (index, layer) in layers.filter(|(_, layer)| layer.units.iter().any(|units| units.by_neuron)) {
        for units in &layer.units {
            workspace
                .need(partials(index, units.shares.first().map(|share| share.lane)), segments * MAX_SLICES * row_bytes);
        }
        workspace.need(BufferId::Lists, 4 * segments * list_pitch(&layer.units));
    }
}

/// The buffer of the partial sums that a lane adds to in a layer, or with `None` the hot units.
///
/// A submission starts by adding up the last layer's. The cold lanes take two buffers in turn, since using the same one again would put
/// a barrier between the hot neurons and the direct lane.
fn partials(layer: usize, lane: Option<Lane>) -> BufferId {
    if lane.is_none() { BufferId::HotPartials } else { BufferId::ColdPartials(layer % 2) }
}

/// The index of some units in their layer, and a lane's parts of them.
type Portion = (usize, Parts);

/// What a lane runs of a layer, or with `None` its hot units.
fn shares(all_units: &[Units], lane: Option<Lane>) -> impl Iterator<Item = Portion> {
    all_units.iter().enumerate().filter_map(move |(index, units)| match lane {
        None => units.is_hot().then_some((index, Parts::WHOLE)),
        Some(lane) => units.parts_of(lane).map(|parts| (index, parts)),
    })
}

/// Where the list of each of a layer's units starts, in words. A list is its length, and then its entries.
fn list_start(all_units: &[Units], index: usize) -> usize {
    all_units[index].first_neuron + index
}

/// The words that all of a token's lists take.
fn list_pitch(all_units: &[Units]) -> usize {
    all_units.iter().map(|units| 1 + units.neurons()).sum()
}

fn labelled(calls: [Option<Call>; 3], lane: Option<Lane>) -> impl Iterator<Item = Call> {
    calls.into_iter().zip(labels(lane)).filter_map(|(call, label)| Some(call?.labelled(label)))
}

impl Recorder<'_> {
    /// Makes each token's lists, and posts any mask to the `exchange`.
    pub(super) fn list(&mut self, block: &DenseBlock, exchange: Option<&Exchange>) {
        let (all_units, lists) = (block.units, self.buffers.get(BufferId::Lists));
        let ranges: Vec<_> =
            (0..all_units.len()).map(|it| (all_units[it].neurons(), list_start(all_units, it))).collect();
        for (index, (pair, units)) in ranges.chunks(2).zip(all_units.iter().step_by(2)).enumerate() {
            let mask = block.mask_from(units.first_neuron);
            let mut call = self.kernels.compact(mask.as_ref(), pair, &lists, list_pitch(all_units));
            // The first call posts the whole mask.
            if let Some(exchange) = exchange
                && mask.is_some()
                && index == 0
            {
                call = self.kernels.posting_mask(call, exchange);
            }
            self.graph.push(call);
        }
    }

    /// The hot neurons and the direct lane's, which need nothing from the host.
    pub(super) fn run_listed_in_place(&mut self, block: &DenseBlock) {
        let whole = block.units.iter().all(|it| self.kernels.takes_whole(it.gate, it.up, it.down));
        let mut hot = shares(block.units, None);
        // The bus would idle while the hot neurons run, so each of their calls runs beside one of the direct lane's.
        for share in shares(block.units, Some(Lane::Direct)) {
            let calls = self.neuron_calls(block, share, Some(Lane::Direct), whole);
            let mut beside = hot.next().map(|it| self.neuron_calls(block, it, None, whole)).into_iter().flatten();
            for call in calls {
                if let Some(beside) = beside.next() {
                    self.graph.push(beside.beside_next());
                }
                self.graph.push(call);
            }
        }
        for share in hot {
            for call in self.neuron_calls(block, share, None, false) {
                self.graph.push(call);
            }
        }
    }

    /// One call for `whole` neurons, or else one for each of their rows. Neurons that several tokens want from RAM are
    /// gathered by a call before those.
    fn neuron_calls(&mut self, block: &DenseBlock, share: Portion, lane: Option<Lane>, whole: bool) -> Vec<Call> {
        let units = &block.units[share.0];
        let (rows, work) = (rows_at(&self.fetch(units.place, false), units), self.counted_work(block, share, lane));
        if lane.is_some() {
            // Each further row may read as much again, since only some of the neurons that they share are gathered.
            self.graph.bus_bytes += (self.rows() - 1) * units.place.bytes;
        }
        let mut calls =
            Vec::from_iter(self.kernels.gather_common(&rows, &work, block.mask_from(units.first_neuron).as_ref()));
        if whole {
            let mut call = self.kernels.whole_neurons(&rows, &work).labelled("direct neurons");
            if let Some((place, gates)) = units.hot_gates {
                let gate_rows = self.fetch(place, false);
                call = self.kernels.with_hot_gates(call, &gate_rows, gates.neurons);
            }
            calls.push(call);
            return calls;
        }
        // Calls that write one buffer cannot run at once.
        let buffer = if lane.is_none() { BufferId::Values(InputSlot::Hidden) } else { BufferId::Hidden };
        let hidden = FloatRows { rows: self.buffers.get(buffer), ..self.hidden(units.neurons()) };
        calls.extend(labelled(self.kernels.listed_neurons(&rows, &work, &hidden), lane));
        calls
    }

    fn counted_work(&mut self, block: &DenseBlock, (index, parts): Portion, lane: Option<Lane>) -> NeuronWork {
        let (units, pitch) = (&block.units[index], list_pitch(block.units));
        let counters = Some((self.buffers.get(BufferId::Counters(accumulator(lane))), self.graph.counted.len()));
        self.graph.counted.push(Counted { layer: block.layer, units: index, lane });
        let common = (lane.is_some() && self.kernels.tokens != Tokens::ONE)
            .then(|| CommonNeurons { buffer: self.buffers.get(BufferId::Slot(0)), neurons: units.neurons() })
            .filter(|common| common.capacity(units.gate.stride) > 0);
        let lists = self.per_token(BufferId::Lists, 4 * pitch);
        let list = List { lists, start: list_start(block.units, index), pitch, parts, staged_token: None, common };
        let bias = self.bias(units.gate_bias.as_ref(), units.first_neuron);
        NeuronWork { counters, bias, ..self.work(units, list, partials(block.layer, lane)) }
    }

    fn work(&mut self, units: &Units, list: List, partials: BufferId) -> NeuronWork {
        let partials = self.per_token(partials, 4 * MAX_SLICES * self.config.hidden_size);
        if !self.partials.contains(&partials) {
            self.partials.push(partials.clone());
        }
        NeuronWork {
            list,
            input: self.stream(),
            activation: units.activation,
            bias: Bias::default(),
            partials,
            counters: None,
        }
    }

    /// The host computes the gates, and uploads the rest of the neurons that fire, for one token after another.
    pub(super) fn run_listed_staged(&mut self, block: &DenseBlock) {
        for (index, parts) in shares(block.units, Some(Lane::Staged)) {
            for token in 0..self.rows() {
                self.graph.on_host(Stage::Gates { layer: block.layer, units: index, parts, token });
                for slice in FiredSlice::cover(&block.units[index], parts, self.slot_bytes()) {
                    self.run_slice(block.layer, &block.units[index], slice, token);
                }
            }
        }
    }

    fn run_slice(&mut self, layer: usize, units: &Units, slice: FiredSlice, token: usize) {
        let (slot, hidden) = (self.buffers.get(BufferId::Slot(self.graph.next_slot())), self.hidden(slice.capacity));
        let ((up, down), rows) = (slice.layouts(), |layout| GpuRows { place: slot.clone(), layout });
        let (up, down) = (up.map(rows), rows(down));
        let from = slot.slice(FiredSlice::GATES_START, 4 * slice.capacity);
        let to = hidden.rows.slice(4 * token * hidden.pitch, from.bytes);
        self.graph.fill(units.place, Some(slice));
        self.graph.push(Command::Copy { from, to, amount: Amount::Whole });
        let list = List { staged_token: Some(token), ..List::whole(slot, 0) };
        let work = self.work(units, list, partials(layer, Some(Lane::Staged)));
        for call in labelled(self.kernels.after_gates(up.as_ref(), &down, &work, &hidden), Some(Lane::Staged)) {
            self.graph.push(call);
        }
    }
}
