//! A dense feed-forward block on the CPU back end, from RAM and from disk.

use std::ops::Range;

use super::state::{Run, State, output_of, part};
use crate::Result;
use crate::cpu::{self, Write, add_to_each, multiply};
use crate::lanes::{Listed, Store};
use crate::plan::{Capture, LayerLayout, Parts, Tier};
use crate::runner::batch::{Row, Segment};

/// Which neurons each row of a pass runs.
struct Selection<'a> {
    /// `[row][ffn_size]`
    scores: &'a [f32],
    ffn_size: usize,
    rows: &'a [Row],
}

impl Selection<'_> {
    /// A NaN selects its neuron: a damaged predictor must not silently switch the layer off.
    fn has(&self, row: usize, neuron: usize) -> bool {
        let score = self.scores[row * self.ffn_size + neuron];
        score >= self.rows[row].threshold || score.is_nan()
    }
}

impl Run<'_, '_> {
    pub(super) fn run_dense(&mut self, index: usize, layer: &LayerLayout, selected: bool) -> Result<()> {
        let row_count = self.pass.rows.len();
        let is_traced = self.state.capture == Some(Capture::Layer);
        let State { input, ffn, block_output, .. } = &mut *self.state;
        if let Some(trace) = self.pass.trace.as_mut().filter(|_| is_traced) {
            trace.predictor_inputs.extend_from_slice(self.pass.residual);
            for row in 0..row_count {
                trace.inputs.extend_from_slice(input.floats(row));
            }
        }
        let whole = layer.units.iter().filter(|units| !units.by_neuron);
        let out = output_of(layer, block_output, self.pass.residual);
        if layer.has_post_norms() {
            out.fill(0.0);
        }
        ffn.run_whole(self.weights, whole, input, out);
        if layer.units.iter().any(|units| units.by_neuron) {
            // The order of a sum by neuron follows the neurons that its rows want, so sequences never share one.
            for Segment { rows, .. } in self.pass.segments {
                if !self.pass.rows[rows.start].is_decoded {
                    self.run_prompt_by_neuron(layer, selected, rows)?;
                    continue;
                }
                for row in rows.clone() {
                    self.run_decoded_by_neuron(index, layer, selected, row)?;
                    if selected && self.state.capture == Some(Capture::Energy) {
                        self.capture_energy(index, layer, row)?;
                    }
                }
            }
        }
        if let Some(trace) = self.pass.trace.as_mut().filter(|_| is_traced) {
            for row in 0..row_count {
                let activations = &self.state.ffn.feed_forward.outputs(row)[..layer.spec.ffn.dense_size()];
                trace.activations.extend_from_slice(activations);
            }
        }
        Ok(())
    }

    fn run_decoded_by_neuron(&mut self, index: usize, layer: &LayerLayout, selected: bool, row: usize) -> Result<()> {
        let (State { input, ffn, scores, mask, block_output, .. }, pass) = (&mut *self.state, &mut self.pass);
        let selection = Selection { scores, ffn_size: layer.spec.ffn.dense_size(), rows: pass.rows };
        mask.fill(0);
        for neuron in 0..selection.ffn_size {
            mask[neuron / 32] |= u32::from(!selected || selection.has(row, neuron)) << (neuron % 32);
        }
        let parts = layer.units.iter().map(|units| (units, Parts::WHOLE));
        ffn.run_listed(
            self.weights,
            parts,
            Listed { input, token: row, mask },
            output_of(layer, block_output, pass.residual),
            |units, picked, fired| {
                pass.meter.add_list(
                    index,
                    units,
                    units.shares.first().map(|share| share.lane),
                    picked,
                    [picked, fired],
                );
            },
        )
    }

    fn run_prompt_by_neuron(&mut self, layer: &LayerLayout, selected: bool, rows: &Range<usize>) -> Result<()> {
        let State { input, passing_input, ffn, scores, hidden_size, block_output, .. } = &mut *self.state;
        let (input, pool) = (passing_input.of_tokens(input, rows.clone()), self.weights.pool);
        let out = &mut output_of(layer, block_output, self.pass.residual)[part(rows, *hidden_size)];
        let selection = Selection { scores, ffn_size: layer.spec.ffn.dense_size(), rows: self.pass.rows };
        let is_wanted = |neuron| !selected || rows.clone().any(|row| selection.has(row, neuron));
        each_run(self.weights.store, layer, is_wanted, |run| {
            let runs = |row: usize, index: usize| !selected || selection.has(rows.start + row, run.neuron(index));
            ffn.feed_forward.neurons_batched(pool, run.weights, Some(&runs), input, out);
        })
    }

    /// Computes every neuron for a row, only to weigh the selected ones against all.
    fn capture_energy(&mut self, index: usize, layer: &LayerLayout, row: usize) -> Result<()> {
        let State { input, passing_input, hidden, scores, .. } = &mut *self.state;
        let (input, pool) = (passing_input.of_tokens(input, row..row + 1), self.weights.pool);
        let selection = Selection { scores, ffn_size: layer.spec.ffn.dense_size(), rows: self.pass.rows };
        each_run(
            self.weights.store,
            layer,
            |_| true,
            |run| {
                let (weights, neurons) = (run.weights, run.weights.gate.rows);
                let (gates, ups) = hidden[..2 * neurons].split_at_mut(neurons);
                multiply(pool, &[weights.gate], input, gates, neurons, Write::Store);
                if let Some(bias) = weights.gate_bias {
                    add_to_each(gates, bias);
                }
                match weights.up {
                    Some(up) => multiply(pool, &[up], input, ups, neurons, Write::Store),
                    None => ups.fill(1.0),
                }
                let energy = |at: usize| weights.activation.output(gates[at], ups[at]).powi(2);
                let kept = (0..neurons).filter(|&at| selection.has(row, run.neuron(at))).map(energy).sum();
                self.pass.meter.add_energy(index, kept, (0..neurons).map(energy).sum());
            },
        )
    }
}

/// Neurons that lie side by side in RAM.
struct NeuronRun<'a> {
    weights: cpu::Units<'a>,
    first_neuron: usize,
    /// Which they are from the first on, if they were gathered from disk.
    gathered: Option<&'a [u32]>,
}

impl NeuronRun<'_> {
    /// The number in its layer of the neuron at `index`.
    fn neuron(&self, index: usize) -> usize {
        self.first_neuron + self.gathered.map_or(index, |neurons| neurons[index] as usize)
    }
}

/// Gives `take` all of a layer's neurons that are in RAM, and then those on disk that are wanted.
fn each_run(
    store: &Store,
    layer: &LayerLayout,
    is_wanted: impl Fn(usize) -> bool,
    mut take: impl FnMut(&NeuronRun),
) -> Result<()> {
    let on_disk = layer.units.iter().find(|units| units.place.tier == Tier::Disk).map(|units| {
        let wanted = (0..units.neurons() as u32).filter(|&neuron| is_wanted(units.first_neuron + neuron as usize));
        (units, store.read_neurons(units.place, wanted))
    });
    for units in layer.units.iter().filter(|units| units.place.tier != Tier::Disk) {
        take(&NeuronRun { weights: store.units(units), first_neuron: units.first_neuron, gathered: None });
    }
    if let Some((units, mut reading)) = on_disk {
        while let Some(some) = reading.next_neurons(units)? {
            take(&NeuronRun { weights: some.rows, first_neuron: units.first_neuron, gathered: Some(some.neurons) });
        }
    }
    Ok(())
}
