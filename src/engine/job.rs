//! One caller's work in the scheduler, and the queue by which its results reach that caller.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::batch_room::BatchRoom;
use super::generation::{Generation, Sampled};
use super::step::{Admission, Engine, Sequence};
use crate::plan::PAGE_TOKENS;
use crate::text::TextModel;
use crate::{Cancel, Error, Result};

/// How many outputs a job may be ahead of its caller. Others' steps advance it, so it would otherwise run on unread.
const LOOK_AHEAD: usize = 16;

#[derive(Debug)]
pub(super) enum Goal {
    Reply(Box<Generation>),
    /// The logits that follow the job's tokens.
    Logits,
}

#[derive(Debug)]
pub(super) enum Output {
    /// A chunk of the prompt has been computed. `done` and `total` leave out the `cached` tokens.
    Prompt {
        cached: usize,
        done: usize,
        total: usize,
    },
    /// A reply's next token, and the time that the job's steps have taken since the one before.
    Token(Sampled, Duration),
    Logits(Vec<f32>),
}

type Queue = Mutex<VecDeque<Result<Output>>>;

fn lock(queue: &Queue) -> MutexGuard<'_, VecDeque<Result<Output>>> {
    queue.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The caller's end of a job. Dropping it ends the job.
#[derive(Debug)]
pub(super) struct Ticket(Arc<Queue>);

impl Ticket {
    pub(super) fn take(&self) -> Option<Result<Output>> {
        lock(&self.0).pop_front()
    }

    pub(super) fn has_output(&self) -> bool {
        !lock(&self.0).is_empty()
    }
}

#[derive(Debug)]
pub(super) struct Job {
    pub sequence: Sequence,
    /// Whether it was in a batch that failed. Its next step then shows whether the fault is its own.
    pub runs_alone: bool,
    goal: Goal,
    cancel: Cancel,
    outputs: Weak<Queue>,
    /// How many tokens its first step found in the cache.
    cached: Option<usize>,
    is_reading_prompt: bool,
    is_over: bool,
    unreported_time: Duration,
}

impl Job {
    pub(super) fn new(sequence: Sequence, goal: Goal, cancel: Cancel) -> (Self, Ticket) {
        // The last chunk of a prompt gives two outputs at once.
        let queue = Arc::new(Mutex::new(VecDeque::with_capacity(LOOK_AHEAD + 1)));
        let job = Self {
            sequence,
            runs_alone: false,
            goal,
            cancel,
            outputs: Arc::downgrade(&queue),
            cached: None,
            is_reading_prompt: true,
            is_over: false,
            unreported_time: Duration::ZERO,
        };
        (job, Ticket(queue))
    }

    /// Whether it has finished, failed, been cancelled or lost its caller.
    pub(super) fn has_ended(&mut self) -> bool {
        if let Err(error) = self.cancel.check() {
            self.fail(error);
        }
        self.is_over || self.outputs.strong_count() == 0
    }

    /// Whether its caller has read enough of its outputs. A job that was set aside waits until they are all read.
    pub(super) fn is_wanted(&self) -> bool {
        let most = if self.sequence.is_open() { LOOK_AHEAD } else { 1 };
        self.outputs.upgrade().is_some_and(|queue| lock(&queue).len() < most)
    }

    /// Whether an `older` job is about to compute tokens that this one, which has not started, could then reuse.
    pub(super) fn gains_from(&self, older: &Self, is_recurrent: bool) -> bool {
        if self.cached.is_some() || !older.is_reading_prompt || older.sequence.scope != self.sequence.scope {
            return false;
        }
        let theirs = &older.sequence.tokens;
        let common = theirs.iter().zip(&self.sequence.tokens).take_while(|(theirs, own)| theirs == own).count();
        if is_recurrent {
            // A state is saved as the older job goes on from a checkpoint.
            let ahead = older.sequence.computed()..=common;
            return older.sequence.checkpoints.iter().any(|checkpoint| ahead.contains(checkpoint));
        }
        let reusable = if common == theirs.len() { common } else { common / PAGE_TOKENS * PAGE_TOKENS };
        older.sequence.computed() < reusable
    }

    pub(super) fn fail(&mut self, error: Error) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.send(Err(error));
        }
    }

    pub(super) fn schedule(&mut self, engine: &mut Engine, room: &mut BatchRoom) -> Admission {
        self.sequence.top_k_suffices = matches!(&self.goal, Goal::Reply(generation) if generation.top_k_suffices());
        engine.schedule(&mut self.sequence, room)
    }

    /// Hands the caller what comes of the job's `segment` of the engine's last step, which began at `start`.
    pub(super) fn deliver(
        &mut self,
        engine: &mut Engine,
        segment: usize,
        start: Instant,
        text: &TextModel,
    ) -> Result<()> {
        self.runs_alone = false;
        if self.is_reading_prompt {
            let cached = *self.cached.get_or_insert(self.sequence.chunk.start);
            let (done, total) = (self.sequence.chunk.end.saturating_sub(cached), self.sequence.tokens.len() - cached);
            self.send(Ok(Output::Prompt { cached, done, total }));
        }
        if !self.sequence.is_computed() {
            self.unreported_time += start.elapsed();
            return Ok(());
        }

        if std::mem::take(&mut self.is_reading_prompt) {
            engine.mark_end(&self.sequence);
        }
        let output = match &mut self.goal {
            Goal::Logits => {
                self.is_over = true;
                Output::Logits(engine.runner.scores(segment).logits.to_vec())
            }
            Goal::Reply(generation) => {
                let sampled = generation.choose(engine, segment, text, &self.cancel)?;
                self.is_over = generation.is_over();
                self.sequence.tokens.push(sampled.token);
                Output::Token(sampled, std::mem::take(&mut self.unreported_time) + start.elapsed())
            }
        };
        self.send(Ok(output));
        Ok(())
    }

    fn send(&self, output: Result<Output>) {
        if let Some(queue) = self.outputs.upgrade() {
            lock(&queue).push_back(output);
        }
    }
}
