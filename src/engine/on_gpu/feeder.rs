//! Encodes a program's scripts ahead of the GPU, and submits them in order.

use std::collections::VecDeque;

use super::buffers::Buffers;
use crate::Result;
use crate::gpu::{Gpu, Script, Timer};
use crate::plan::Work;

/// Scripts that are kept encoded: a layer's worth, with a host lane.
const AHEAD: usize = 3;

pub(super) struct Feeder {
    scripts: Vec<Script>,
    /// Whether the next pass will want the same commands, so that they can be encoded during this one.
    repeats: bool,
    /// How many scripts of this pass are encoded. It runs past their number into the next pass.
    encoded: usize,
    ready: VecDeque<wgpu::CommandBuffer>,
    /// What the next submission holds, and the mailboxes that it uses.
    due: Vec<wgpu::CommandBuffer>,
    due_mailboxes: Vec<Work>,
    pub tokens: usize,
    pub timer: Option<Timer>,
}

impl Feeder {
    pub(super) fn new(scripts: Vec<Script>, repeats: bool) -> Self {
        let (ready, due, due_mailboxes) = Default::default();
        Self { scripts, repeats, encoded: 0, ready, due, due_mailboxes, tokens: 1, timer: None }
    }

    /// Drops what was encoded ahead. Only between passes.
    pub(super) fn restart(&mut self) {
        self.ready.clear();
        self.encoded = 0;
    }

    pub(super) fn end_pass(&mut self) {
        self.encoded -= self.scripts.len();
    }

    fn encode_next(&mut self, gpu: &Gpu) {
        let script = &self.scripts[self.encoded % self.scripts.len()];
        self.ready.push_back(script.encode(gpu, self.tokens, self.timer.as_mut()));
        self.encoded += 1;
    }

    /// For the time that the host would otherwise wait.
    pub(super) fn encode_ahead(&mut self, gpu: &Gpu) {
        let passes = if self.repeats && self.timer.is_none() { 2 } else { 1 };
        while self.ready.len() < AHEAD && self.encoded < passes * self.scripts.len() {
            self.encode_next(gpu);
        }
    }

    pub(super) fn queue_script(&mut self, gpu: &Gpu, mailboxes: &[Work]) {
        if self.ready.is_empty() {
            self.encode_next(gpu);
        }
        self.due.extend(self.ready.pop_front());
        self.due_mailboxes.extend(mailboxes);
    }

    pub(super) fn queue(&mut self, commands: wgpu::CommandBuffer, mailbox: Work) {
        self.due.push(commands);
        self.due_mailboxes.push(mailbox);
    }

    pub(super) fn submit(&mut self, gpu: &Gpu, buffers: &Buffers) -> Result<()> {
        if !self.due.is_empty() {
            let submission = gpu.submit(self.due.drain(..))?;
            self.due_mailboxes.drain(..).for_each(|work| buffers.mailbox(work).claim(submission.clone()));
        }
        Ok(())
    }
}
