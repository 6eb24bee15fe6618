//! Encodes a program's command lists ahead of the GPU, and submits them in order.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use super::buffers::Buffers;
use crate::Result;
use crate::cpu::Pool;
use crate::gpu::{CommandList, Encoded, Extent, Gpu, Timer};
use crate::plan::BufferId;

/// How many command lists are kept encoded: a layer's worth, with a host lane.
const AHEAD: usize = 3;

pub(super) struct Submitter {
    pub encoder: Encoder,
    due: Due,
}

pub(super) struct Encoder {
    command_lists: Vec<CommandList>,
    /// Whether the next pass will want the same commands, so that they can be encoded during this one.
    repeats: bool,
    /// How many command lists of this pass are encoded. It runs past their number into the next pass.
    encoded: usize,
    ready: VecDeque<Encoded>,
    /// The batch that those commands are for.
    extent: Extent,
    pub timer: Option<Timer>,
}

/// What the next submission holds, and the mapped buffers that it uses.
#[derive(Default)]
struct Due {
    commands: Vec<Encoded>,
    mapped_buffers: Vec<BufferId>,
}

impl Encoder {
    /// Drops what was encoded ahead. Only between passes.
    pub(super) fn restart(&mut self) {
        self.ready.clear();
        self.encoded = 0;
    }

    pub(super) fn begin_pass(&mut self, extent: &Extent) {
        if self.extent != *extent {
            self.extent.clone_from(extent);
            self.restart();
        }
    }

    pub(super) fn end_pass(&mut self) {
        self.encoded -= self.command_lists.len();
    }

    fn encode_next(&mut self, gpu: &Gpu) {
        let command_list = &self.command_lists[self.encoded % self.command_lists.len()];
        self.ready.push_back(command_list.encode(gpu, &self.extent, self.timer.as_mut()));
        self.encoded += 1;
    }

    /// Fills time in which the host would otherwise wait.
    pub(super) fn encode_ahead(&mut self, gpu: &Gpu) {
        let passes = if self.repeats && self.timer.is_none() { 2 } else { 1 };
        while self.ready.len() < AHEAD && self.encoded < passes * self.command_lists.len() {
            self.encode_next(gpu);
        }
    }
}

impl Due {
    fn submit(&mut self, gpu: &Gpu, buffers: &Buffers) -> Result<()> {
        if !self.commands.is_empty() {
            let submission = gpu.submit(self.commands.drain(..))?;
            for buffer in self.mapped_buffers.drain(..) {
                buffers.mapped_buffer(buffer).claim(submission.clone());
            }
        }
        Ok(())
    }
}

impl Submitter {
    pub(super) fn new(command_lists: Vec<CommandList>, repeats: bool) -> Self {
        let encoder = Encoder {
            command_lists,
            repeats,
            encoded: 0,
            ready: VecDeque::new(),
            extent: Extent::default(),
            timer: None,
        };
        Self { encoder, due: Due::default() }
    }

    pub(super) fn queue_next(&mut self, gpu: &Gpu, mapped_buffers: &[BufferId]) {
        if self.encoder.ready.is_empty() {
            self.encoder.encode_next(gpu);
        }
        self.due.commands.extend(self.encoder.ready.pop_front());
        self.due.mapped_buffers.extend(mapped_buffers);
    }

    pub(super) fn queue(&mut self, commands: Encoded, mapped_buffer: BufferId) {
        self.due.commands.push(commands);
        self.due.mapped_buffers.push(mapped_buffer);
    }

    pub(super) fn submit(&mut self, gpu: &Gpu, buffers: &Buffers) -> Result<()> {
        self.due.submit(gpu, buffers)
    }

    /// Submits while another thread encodes. One after the other they outlast a layer's attention, and hold up the
    /// host's lanes.
    pub(super) fn submit_and_encode(&mut self, gpu: &Gpu, buffers: &Buffers, pool: &Pool) -> Result<()> {
        let (submitting, encoder) = (Mutex::new((&mut self.due, Ok(()))), Mutex::new(&mut self.encoder));
        pool.run(&|thread| {
            if thread == 0 {
                let (due, result) = &mut *submitting.lock().unwrap_or_else(PoisonError::into_inner);
                *result = due.submit(gpu, buffers);
            }
            if thread == 1 % pool.threads() {
                encoder.lock().unwrap_or_else(PoisonError::into_inner).encode_ahead(gpu);
            }
        });
        submitting.into_inner().unwrap_or_else(PoisonError::into_inner).1
    }
}
