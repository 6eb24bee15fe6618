//! One caller's work in the scheduler, and the queue by which its results reach that caller.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::batch_room::BatchRoom;
use super::draft::{Guesser, Member};
use super::generation::{Generation, Sampled};
use super::sequence::Sequence;
use super::step::{Admission, Engine};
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
    /// A reply's next token.
    Token {
        sampled: Sampled,
        /// What the job's steps have taken since the one before.
        time: Duration,
        /// Whether it follows a guess, and so took no pass of its own.
        was_guessed: bool,
    },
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
    /// Only a reply has one, and only if the model guesses ahead.
    pub guesser: Option<Guesser>,
    /// After a step, the row of its guesses whose logits it needs next, and the last whose logits it has used.
    pub wanted_row: Option<usize>,
    pub kept_row: usize,
    goal: Goal,
    cancel: Cancel,
    outputs: Arc<Queue>,
    /// How many tokens its first step found in the cache.
    cached: Option<usize>,
    is_reading_prompt: bool,
    is_over: bool,
    unreported_time: Duration,
}

impl Job {
    pub(super) fn new(sequence: Sequence, goal: Goal, cancel: Cancel) -> (Self, Ticket) {
        let queue = Arc::new(Mutex::new(VecDeque::with_capacity(LOOK_AHEAD + Guesser::MOST_TOKENS)));
        let job = Self {
            sequence,
            runs_alone: false,
            guesser: None,
            wanted_row: None,
            kept_row: 0,
            goal,
            cancel,
            outputs: Arc::clone(&queue),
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
        self.is_over || !self.has_caller()
    }

    fn has_caller(&self) -> bool {
        Arc::strong_count(&self.outputs) > 1
    }

    /// Leaves its pages to the cache. Tokens that the caller will never read are no part of the text that ends here.
    pub(super) fn finish(mut self, engine: &mut Engine) {
        let unread = lock(&self.outputs).iter().filter(|output| matches!(output, Ok(Output::Token { .. }))).count();
        let is_abandoned = !self.has_caller() || self.cancel.check().is_err();
        if is_abandoned && unread > 0 && !engine.cache.is_recurrent() {
            let computed = self.sequence.computed().min(self.sequence.tokens.len() - 1);
            let length = computed.saturating_sub(unread).max(self.sequence.prompt_length);
            engine.truncate(&mut self.sequence, length);
        }
        engine.finish(&mut self.sequence);
    }

    /// Whether its caller has read enough of its outputs. A job that was set aside waits until they are all read.
    pub(super) fn is_wanted(&self) -> bool {
        let most = if self.sequence.is_open() { LOOK_AHEAD } else { 1 };
        self.has_caller() && lock(&self.outputs).len() < most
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

    /// The job as a drafter needs it, if it has been scheduled to decode a reply's token.
    pub(super) fn for_guessing(&mut self) -> Option<Member<'_>> {
        let Goal::Reply(generation) = &self.goal else { return None };
        let may_guess = self.sequence.is_decoding() && !self.is_reading_prompt && !self.runs_alone;
        let guesser = self.guesser.as_mut().filter(|_| may_guess)?;
        Some(Member { sequence: &mut self.sequence, guesser, tokens_left: generation.room() })
    }

    /// Follows a step that has computed the job's chunk.
    pub(super) fn report_step(&mut self, engine: &mut Engine, start: Instant) {
        (self.runs_alone, self.kept_row) = (false, 0);
        self.wanted_row = self.sequence.is_computed().then_some(0);
        if self.is_reading_prompt {
            let cached = *self.cached.get_or_insert(self.sequence.chunk.start);
            let (done, total) = (self.sequence.chunk.end.saturating_sub(cached), self.sequence.tokens.len() - cached);
            self.send(Ok(Output::Prompt { cached, done, total }));
        }
        if self.sequence.is_computed() && std::mem::take(&mut self.is_reading_prompt) {
            engine.mark_end(&self.sequence);
        }
        self.unreported_time += start.elapsed();
    }

    /// Hands the caller what comes of the wanted row, and of each guess that turns out right, as far as the engine holds their
    /// logits. The job has waited for those since `start`.
    pub(super) fn deliver(&mut self, engine: &mut Engine, mut start: Instant, text: &TextModel) -> Result<()> {
        while let Some(row) = self.wanted_row
            && let Some(output) = engine.output_of(&self.sequence, row)
        {
            self.wanted_row = None;
            let Goal::Reply(generation) = &mut self.goal else {
                self.is_over = true;
                self.send(Ok(Output::Logits(engine.runner.scores(output).logits.to_vec())));
                break;
            };
            let sampled = generation.choose(engine, output, text, &self.cancel)?;
            (self.is_over, self.kept_row) = (generation.is_over(), row);
            // A recurrent state that had gone past the reply's end would be of no use to the next turn.
            let goes_on = !self.is_over && !sampled.may_be_last;
            self.wanted_row = self.sequence.row_of_guess(sampled.token.id, row).filter(|_| goes_on);
            self.sequence.tokens.push(sampled.token);
            let time = std::mem::take(&mut self.unreported_time) + start.elapsed();
            start = Instant::now();
            self.send(Ok(Output::Token { sampled, time, was_guessed: row > 0 }));
        }
        Ok(())
    }

    /// Counts time that the job's step took after its last token.
    pub(super) fn add_time(&mut self, time: Duration) {
        self.unreported_time += time;
    }

    fn send(&self, output: Result<Output>) {
        lock(&self.outputs).push_back(output);
    }
}
