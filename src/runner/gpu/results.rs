//! How the results of a pass come back, in one mapped buffer. Logits that nobody has asked for stay in VRAM.

use bytemuck::cast_slice;

use super::buffers::Buffers;
use super::graph::{Counted, accumulator};
use super::head::{TOP_K_BYTES, logits_bytes};
use super::recorder::Recorder;
use crate::Result;
use crate::gpu::kernels::NeuronCounts;
use crate::gpu::{Amount, Command, Gpu};
use crate::plan::{Accumulator, BufferId, Capture, Layout, MoeLayout, Workspace, WorkspaceShape};
use crate::runner::backend::Work;
use crate::runner::batch::{OutputRow, Outputs};
use crate::runner::meter::Meter;
use crate::text::Candidate;

/// What a pass leaves in the read-back buffer, in this order.
const RESULTS: [BufferId; 6] = [
    BufferId::Logits,
    BufferId::TopK,
    BufferId::Counters(Accumulator::Hot),
    BufferId::Counters(Accumulator::Cold),
    BufferId::Energies,
    BufferId::Misses,
];

/// What follows them if the plan returns the residual. Only a model with several streams has the second.
const RETURNED: [BufferId; 2] = [BufferId::Residual, BufferId::Streams];

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { guessing, .. }: &WorkspaceShape) {
    let returned = RETURNED.into_iter().filter(|&buffer| guessing.returns_residual() && workspace.bytes(buffer) > 0);
    let parts: Vec<_> = RESULTS.into_iter().chain(returned).collect();
    workspace.need_copies_of(BufferId::ReadBack, &parts);
}

impl Recorder<'_> {
    pub(super) fn record_read_back(&mut self, work: Work) {
        let (read_back, mut offset) = (self.buffers.get(BufferId::ReadBack), 0);
        for buffer in RESULTS {
            let from = self.buffers.get(buffer);
            let to = read_back.slice(offset, from.bytes);
            offset += from.bytes;
            let (is_written, adds_up) = match buffer {
                BufferId::Counters(_) => (!self.graph.counted.is_empty(), true),
                BufferId::Energies => (self.capture == Some(Capture::Energy), true),
                BufferId::Misses => (self.plan.layout.moe_layers().any(MoeLayout::can_miss), false),
                _ => (true, false),
            };
            let amount = match buffer {
                BufferId::Logits => Amount::PerWholeLogits(logits_bytes(self.config.vocab_size)),
                BufferId::TopK => Amount::PerOutput(TOP_K_BYTES),
                _ => Amount::Whole,
            };
            if is_written {
                self.graph.push(Command::Copy { from: from.clone(), to, amount });
            }
            if is_written && adds_up {
                self.graph.push(Command::Clear(from));
            }
        }
        if work == Work::Forward && self.plan.guessing.returns_residual() {
            for (buffer, floats) in RETURNED.into_iter().zip([self.config.hidden_size, self.config.streams_width()]) {
                let Some(from) = self.buffers.find(buffer) else { continue };
                let to = read_back.slice(offset, from.bytes);
                offset += from.bytes;
                self.graph.push(Command::Copy { from, to, amount: Amount::PerToken(4 * floats) });
            }
        }
        self.graph.hand_over(BufferId::ReadBack);
    }
}

/// The parts of the read-back buffer.
pub(super) struct Results<'a> {
    logits: &'a [u8],
    top_k: &'a [u8],
    hot_counts: &'a [NeuronCounts],
    cold_counts: &'a [NeuronCounts],
    energies: &'a [[f32; 2]],
    misses: &'a [[u32; 2]],
    /// Those of [`RETURNED`]. They are empty unless the plan returns them.
    pub returned: [&'a [f32]; 2],
}

impl<'a> Results<'a> {
    pub(super) fn new(buffers: &Buffers, mut bytes: &'a [u8]) -> Self {
        let [logits, top_k, hot, cold, energies, misses] =
            RESULTS.map(|buffer| bytes.split_off(..buffers.get(buffer).bytes).unwrap_or_default());
        let (residual, streams) = bytes.split_at(buffers.get(BufferId::Residual).bytes.min(bytes.len()));
        Self {
            logits,
            top_k,
            hot_counts: cast_slice(hot),
            cold_counts: cast_slice(cold),
            energies: cast_slice(energies),
            misses: cast_slice(misses),
            returned: [residual, streams].map(cast_slice),
        }
    }

    /// An output whose highest logits should have sufficed, but are of no use, is left with neither.
    pub(super) fn take_scores(&self, rows: &[OutputRow], outputs: &mut Outputs) {
        for (index, (row, top_k)) in rows.iter().zip(self.top_k.chunks(TOP_K_BYTES)).enumerate() {
            if !row.top_k_suffices {
                let out = outputs.logits_mut(index);
                out.copy_from_slice(&cast_slice(&self.logits[index * logits_bytes(out.len())..])[..out.len()]);
                continue;
            }
            // The first entry's place holds the count, which is past the capacity if the list is of no use.
            let (count, entries) = (cast_slice::<_, u32>(top_k)[0], &cast_slice::<_, Candidate>(top_k)[1..]);
            outputs.top_k[index].extend_from_slice(entries.get(..count as usize).unwrap_or_default());
        }
    }

    /// Counts what GEMVs selected for so many `tokens`.
    pub(super) fn count(&self, layout: &Layout, counted: &[Counted], tokens: usize, meter: &mut Meter) {
        for (index, &Counted { layer, units, lane }) in counted.iter().enumerate() {
            let counts = if accumulator(lane) == Accumulator::Hot { self.hot_counts } else { self.cold_counts }[index];
            let read = [counts.gates_read as usize, counts.rests_read as usize];
            meter.add_list(layer, &layout.layers[layer].units[units], lane, counts.listed as usize, read);
        }
        for (index, (layer, misses)) in layout.layers.iter().zip(self.misses).enumerate() {
            if let Some(moe) = &layer.moe {
                meter.add_experts(index, moe, tokens, misses.map(|experts| experts as usize));
            }
        }
        for (layer, &[selected, all]) in self.energies.iter().enumerate() {
            meter.add_energy(layer, selected, all);
        }
    }
}

/// Fetches all the logits of an output of the last pass, in place of the highest.
pub(super) fn read_logits(gpu: &Gpu, buffers: &Buffers, output: usize, outputs: &mut Outputs) -> Result<()> {
    outputs.top_k[output].clear();
    let (out, read_back) = (outputs.logits_mut(output), buffers.mapped_buffer(BufferId::ReadBack));
    let bytes = logits_bytes(out.len());
    let from = buffers.get(BufferId::Logits).slice(output * bytes, bytes);
    read_back.claim(gpu.submit([gpu.encode_copy(&from, &read_back.binding(), bytes)])?);
    gpu.finish()?;
    read_back.read(gpu, |all| out.copy_from_slice(&cast_slice(&all[..bytes])[..out.len()]))
}
