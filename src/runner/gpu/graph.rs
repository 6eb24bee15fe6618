//! A recorded forward pass: submissions, and what the host does between them.

use std::ops::Range;

use crate::gpu::kernels::Prefetch;
use crate::gpu::{Call, Command};
use crate::lanes::FiredSlice;
use crate::plan::{Accumulator, BufferId, Lane, Parts, Place, SLOTS, STAGING_RING};

pub(super) enum Stage {
    /// Submits the program's next command list, then claims the mapped buffers that it used.
    Submit(Vec<BufferId>),
    /// Waits for a layer's input, and its mask or its routes.
    Await { layer: usize },
    /// Computes the gates of the staged lane's `parts` of a token's list, and keeps the neurons that fire.
    Gates { layer: usize, units: usize, parts: Parts, token: usize },
    /// Fills a buffer of the ring from a place, and has it copied to a slot.
    Fill { ring: usize, slot: usize, place: Place, slice: Option<FiredSlice> },
    /// Uploads the experts of a shard that some tokens have missed.
    UploadMissed { layer: usize, shard: usize, tokens: Range<usize> },
    /// Waits to hear which experts a batch uses.
    AwaitExpertBatches { layer: usize },
    /// Uploads the experts of some of those expert batches to a slot.
    UploadExpertBatches { layer: usize, shard: usize, expert_batches: Range<usize>, slot: usize },
    /// Runs the CPU lane's share of a layer's experts, or of those of its `units`, and posts the sums.
    CpuLane { layer: usize, units: Vec<usize> },
}

/// What one entry of a buffer of counters counts.
pub(super) struct Counted {
    pub layer: usize,
    pub units: usize,
    pub lane: Option<Lane>,
}

/// The accumulator that a lane adds to, or with `None` the hot units.
pub(super) fn accumulator(lane: Option<Lane>) -> Accumulator {
    if lane.is_none() { Accumulator::Hot } else { Accumulator::Cold }
}

/// Builds a program, command by command.
#[derive(Default)]
pub(super) struct Graph {
    pub stages: Vec<Stage>,
    pub command_lists: Vec<Vec<Command>>,
    pub counted: Vec<Counted>,
    /// The bytes that the GPU's lanes read of units which are the CPU lane's for one token.
    pub handed_over: Vec<(Lane, usize)>,
    /// The most that the open command list reads from RAM in place.
    pub bus_bytes: usize,
    /// The guessed expert that the GEMVs which are pushed now bring part of.
    pub guessed_expert: Option<Prefetch>,
    open: Vec<Command>,
    mapped_buffers: Vec<BufferId>,
    /// Where in `open` the last slot was taken. No later call reads the other slot.
    slot_taken_at: usize,
    slots_taken: usize,
    fills: usize,
}

impl Graph {
    pub(super) fn push(&mut self, command: impl Into<Command>) {
        self.open.push(match (command.into(), &mut self.guessed_expert) {
            (Command::Call(call), Some(prefetch)) => prefetch.add_to(call).into(),
            (command, _) => command,
        });
    }

    /// Notes that the open command list uses a mapped buffer.
    pub(super) fn uses(&mut self, mapped_buffer: BufferId) {
        self.mapped_buffers.push(mapped_buffer);
    }

    /// Ends the open command list.
    pub(super) fn submit(&mut self) {
        if !self.open.is_empty() {
            self.command_lists.push(std::mem::take(&mut self.open));
            self.stages.push(Stage::Submit(std::mem::take(&mut self.mapped_buffers)));
            (self.slot_taken_at, self.bus_bytes) = (0, 0);
        }
    }

    /// Ends the open command list, whose last copies fill a mapped buffer. The host must verify the count before it reads that.
    pub(super) fn hand_over(&mut self, mapped_buffer: BufferId) {
        self.uses(mapped_buffer);
        self.push(Command::ReportCount);
        self.submit();
    }

    pub(super) fn on_host(&mut self, stage: Stage) {
        self.submit();
        self.stages.push(stage);
    }

    pub(super) fn next_slot(&self) -> usize {
        self.slots_taken % SLOTS
    }

    /// Stages a place, or some of its neurons, into the next slot.
    pub(super) fn fill(&mut self, place: Place, slice: Option<FiredSlice>) {
        self.fill_by(Stage::Fill { ring: self.fills % STAGING_RING, slot: self.next_slot(), place, slice });
        self.fills += 1;
    }

    /// Adds a stage that fills the next slot.
    pub(super) fn fill_by(&mut self, stage: Stage) {
        self.on_host(stage);
        self.slots_taken += 1;
    }

    /// Keeps later prefetches from running beside the calls so far, whose results they may need.
    pub(super) fn fence(&mut self) {
        self.slot_taken_at = self.open.len();
    }

    /// Puts a call before those that the next prefetch runs beside, so that the prefetch can use its result.
    pub(super) fn push_before_prefetch(&mut self, call: Call) {
        self.open.insert(self.slot_taken_at, call.into());
        self.slot_taken_at += 1;
    }

    /// Copies so many `bytes` into the next slot, in parts that run beside the products since the last slot was taken.
    /// `part` makes the call for one of them.
    pub(super) fn prefetch(&mut self, bytes: usize, part: impl Fn(Range<usize>) -> Call) {
        let weight = |command: &Command| match command {
            Command::Call(call) => call.weight_bytes + call.equivalent_bytes,
            _ => 0,
        };
        let carriers = self.open.split_off(self.slot_taken_at);
        let total: usize = carriers.iter().map(weight).sum();
        let (mut carried, mut copied) = (0, 0);
        for command in carriers {
            carried += weight(&command);
            let share = bytes as u128 * carried as u128 / total.max(1) as u128;
            let end = (share as usize).next_multiple_of(crate::plan::ALIGNMENT).min(bytes);
            if end > copied {
                self.push(part(copied..end).beside_next());
                copied = end;
            }
            self.push(command);
        }
        if copied < bytes {
            self.push(part(copied..bytes));
        }
        self.fence();
        self.slots_taken += 1;
    }
}
