//! Records a dense feed-forward block: split its neurons among the lanes, run, and sum in a fixed order.

use super::buffers::Buffers;
use super::graph::Stage;
use super::recorder::{Needs, Recorder};
use super::tap::Tapped;
use crate::gpu::Binding;
use crate::gpu::kernels::{Epilogue, GpuRows, Mask, NeuronRows, Transform};
use crate::plan::{BufferId, Capture, InputSlot, Lane, Units, Workspace, WorkspaceShape};

pub(super) fn declare_activations(needs: &mut Needs, neurons_at_once: usize) {
    needs.hidden(neurons_at_once);
    needs.input(InputSlot::Hidden, 1, neurons_at_once);
}

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { layout, .. }: &WorkspaceShape) {
    workspace.need(BufferId::Energies, 8 * layout.layers.len());
}

/// Neurons that no router chooses among.
pub(super) struct DenseBlock<'a> {
    pub layer: usize,
    pub units: &'a [Units],
    /// The neurons that run, if not all.
    pub mask: Option<Mask>,
    /// The buffer that the block's output is added to.
    pub output: BufferId,
}

impl DenseBlock<'_> {
    pub(super) fn mask_from(&self, first_neuron: usize) -> Option<Mask> {
        self.mask.clone().map(|mask| Mask { first_neuron, ..mask })
    }
}

/// Units in parts that each fit a slot, if they need one.
pub(super) fn runs(all_units: &[Units], buffers: &Buffers) -> Vec<Units> {
    let limit = |units: &Units| if units.is_hot() { usize::MAX } else { buffers.get(BufferId::Slot(0)).bytes };
    all_units.iter().flat_map(|units| units.runs(limit(units))).collect()
}

/// Puts a cold run before each hot one. An upload runs beside the products since the last upload, so each hot run hides one.
fn interleaved(runs: Vec<Units>) -> Vec<Units> {
    let (hot, cold): (Vec<_>, Vec<_>) = runs.into_iter().partition(Units::is_hot);
    let (mut cold, mut ordered) = (cold.into_iter(), Vec::new());
    for run in hot {
        ordered.extend(cold.next());
        ordered.push(run);
    }
    ordered.extend(cold);
    ordered
}

/// Whether the host needs the layer's input, to compute neurons or to choose which to stage.
pub(super) fn waits_for_host(all_units: &[Units]) -> bool {
    all_units.iter().any(|units| units.uses(Lane::Cpu) || (units.by_neuron && units.uses(Lane::Staged)))
}

/// The labels of gate, up and down in a profile.
pub(super) fn labels(lane: Option<Lane>) -> [&'static str; 3] {
    match lane {
        None => ["gate", "up", "down"],
        Some(Lane::Direct) => ["direct gate", "direct up", "direct down"],
        Some(_) => ["staged gate", "staged up", "staged down"],
    }
}

pub(super) fn rows_at(place: &Binding, units: &Units) -> NeuronRows {
    NeuronRows { place: place.clone(), gate: units.gate, up: units.up, down: units.down }
}

impl Recorder<'_> {
    pub(super) fn record_dense(&mut self, block: &DenseBlock) {
        if self.kernels.tokens.is_many() {
            self.stream_units(block);
        } else {
            self.share_among_lanes(block);
        }
    }

    /// For many tokens nearly every neuron fires, so all are brought to the GPU, once.
    fn stream_units(&mut self, block: &DenseBlock) {
        self.tap(&Tapped::PredictorInput, self.residual().rows);
        self.tap(&Tapped::Input, self.stream().values);
        self.tap(&Tapped::InputScale, self.stream().scales);
        for run in interleaved(runs(block.units, self.buffers)) {
            let place = self.fetch(run.place, false);
            self.run_whole(block, &run, &place, None);
            self.tap(&Tapped::activations(&run), self.buffers.get(BufferId::Hidden));
        }
    }

    /// Leaves every neuron's activation in the hidden buffer.
    fn activate(&mut self, units: &Units, place: &Binding, mask: Option<&Mask>, lane: Option<Lane>) {
        let (rows, [gate_label, up_label, _]) = (rows_at(place, units), labels(lane));
        let (input, hidden, activation) = (self.stream(), self.hidden(units.neurons()), units.activation);
        let (gate, Some(up)) = (rows.gate(), rows.up()) else {
            let call = self.kernels.matmul(&rows.gate(), &input, Epilogue::Activate(&hidden, activation, mask), 0);
            let bias = self.bias(units.gate_bias.as_ref(), units.first_neuron);
            self.graph.push(bias.add_to(call).labelled(gate_label));
            return;
        };
        if mask.is_none() && gate.layout.format == up.layout.format {
            let call = self.kernels.paired_matmul(&gate, up.layout.start, &input, Epilogue::Glu(&hidden, activation));
            self.graph.push(call.labelled(if lane == Some(Lane::Direct) {
                "direct gate and up"
            } else {
                "gate and up"
            }));
        } else {
            self.graph.push(self.kernels.matmul(&gate, &input, Epilogue::Store(&hidden), 0).labelled(gate_label));
            let epilogue = Epilogue::Gated(&hidden, activation, mask);
            self.graph.push(self.kernels.matmul(&up, &input, epilogue, 0).labelled(up_label));
        }
    }

    /// Reads every row of some of a block's `units`, and adds their output to the block's.
    fn run_whole(&mut self, block: &DenseBlock, units: &Units, place: &Binding, lane: Option<Lane>) {
        self.activate(units, place, block.mask_from(units.first_neuron).as_ref(), lane);
        let (input, output) =
            (self.input(InputSlot::Hidden, units.neurons()), self.float_rows(block.output, self.config.hidden_size));
        self.graph.push(self.kernels.make_input(&self.hidden(units.neurons()), &Transform::None, &input));
        let down = GpuRows { place: place.clone(), layout: units.down };
        let call = if units.by_neuron {
            self.kernels.transposed_matmul(&down, &input, Epilogue::Add(&output))
        } else {
            self.kernels.matmul(&down, &input, Epilogue::Add(&output), 0)
        };
        self.graph.push(call.labelled(labels(lane)[2]));
    }

    /// Runs a few tokens. The host is told what it needs first, so that all lanes start together.
    fn share_among_lanes(&mut self, block: &DenseBlock) {
        let (layer, all_units) = (block.layer, block.units);
        let is_listed = all_units.iter().any(|units| units.by_neuron);
        let waits = waits_for_host(all_units);

        let exchange = self.buffers.exchange.as_ref().filter(|_| waits);
        if is_listed {
            self.list(block, exchange);
        }
        if waits {
            let is_mask_posted = is_listed && exchange.is_some();
            self.post_to_host(block.mask.as_ref().filter(|_| !is_mask_posted));
        }
        if is_listed {
            self.run_listed_in_place(block);
        } else {
            self.run_whole_share(block, None);
            self.run_whole_share(block, Some(Lane::Direct));
        }
        if waits {
            self.graph.on_host(Stage::Await { layer });
        }
        if is_listed {
            self.run_listed_staged(block);
        } else {
            self.run_whole_share(block, Some(Lane::Staged));
        }

        let on_cpu: Vec<_> = (0..all_units.len()).filter(|&index| all_units[index].uses(Lane::Cpu)).collect();
        let cpu_sums = (!on_cpu.is_empty()).then(|| self.run_on_cpu(layer, on_cpu));
        let partials = std::mem::take(&mut self.partials);
        if !partials.is_empty() || cpu_sums.is_some() {
            let output = self.float_rows(block.output, self.config.hidden_size);
            self.graph.push(self.kernels.sum_lanes(&output.rows, output.columns, &partials, cpu_sums.as_ref()));
        }
        if self.capture == Some(Capture::Energy) {
            self.capture_energy(block);
        }
    }

    /// Runs the units that a lane has, or with `None` the hot ones.
    fn run_whole_share(&mut self, block: &DenseBlock, lane: Option<Lane>) {
        for units in block.units.iter().filter(|units| lane.map_or(units.is_hot(), |lane| units.uses(lane))) {
            let place = self.fetch(units.place, lane == Some(Lane::Staged));
            self.run_whole(block, units, &place, lane);
        }
    }

    /// Computes every neuron, only to weigh the selected ones against all.
    fn capture_energy(&mut self, block: &DenseBlock) {
        for run in runs(block.units, self.buffers) {
            let Some(mask) = block.mask_from(run.first_neuron) else { return };
            let place = self.fetch(run.place, false);
            self.activate(&run, &place, None, None);
            let (hidden, energies) = (self.hidden(run.neurons()), self.buffers.get(BufferId::Energies));
            self.graph.push(self.kernels.energy(&hidden, &mask, &energies, block.layer));
        }
    }
}
