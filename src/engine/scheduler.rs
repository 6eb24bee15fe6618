//! Chooses the jobs of the next batch, and the one that gives way when the pages run out.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use arrayvec::ArrayVec;

use super::batch_room::BatchRoom;
use super::draft::guess_for;
use super::growth::Growth;
use super::job::Job;
use super::step::{Admission, Engine};
use crate::plan::MAX_SEGMENTS;
use crate::text::TextModel;
use crate::{Error, Result};

/// Jobs take turns to lead a batch, and the others join as far as there is room. So a long prompt holds up a reply
/// for no more than a chunk at a time.
pub(super) struct Scheduler {
    pub engine: Engine,
    /// `None` if the context is fixed.
    growth: Option<Growth>,
    /// The oldest comes first.
    jobs: Vec<Job>,
    /// The index of the job that leads the next batch.
    turn: usize,
    /// The indices of the jobs in the batch under way.
    batch: Vec<usize>,
}

impl Scheduler {
    pub(super) fn new(engine: Engine, growth: Option<Growth>) -> Self {
        Self { engine, growth, jobs: Vec::new(), turn: 0, batch: Vec::with_capacity(MAX_SEGMENTS) }
    }

    pub(super) fn add(&mut self, jobs: impl Iterator<Item = Job>) {
        self.jobs.extend(jobs);
    }

    /// Runs a batch, if any job is wanted: the oldest such job can take every other's pages.
    pub(super) fn step(&mut self, text: &TextModel) {
        self.retire();
        self.grow_if_needed();
        let start = Instant::now();
        match (self.catching_panics(Self::run_batch), &self.batch[..]) {
            (Ok(()), _) => self.deliver(start, text),
            (Err(error), &[only]) if self.jobs[only].sequence.guesses.is_empty() => self.jobs[only].fail(error),
            (Err(_), _) => self.run_alone_next(),
        }
        for job in members(&mut self.jobs, &self.batch) {
            job.sequence.guesses.clear();
        }
        self.retire();
    }

    /// After a failure, each job of the batch runs by itself and with no guesses, which shows whether the fault is its own.
    fn run_alone_next(&mut self) {
        for job in members(&mut self.jobs, &self.batch) {
            job.runs_alone = true;
        }
    }

    /// If the context cannot grow, only the jobs that need more of it fail.
    fn grow_if_needed(&mut self) {
        while let Some(index) =
            self.jobs.iter().position(|job| job.sequence.tokens.len() > self.engine.summary().context)
        {
            let grow = |Self { engine, growth, jobs, .. }: &mut Self| {
                let (needed, context) = (jobs[index].sequence.tokens.len(), engine.summary().context);
                let growth = growth.as_ref().ok_or(Error::ContextFull { needed, context })?;
                for job in jobs {
                    engine.set_aside(&mut job.sequence);
                }
                growth.grow(engine, needed)
            };
            if let Err(error) = self.catching_panics(grow) {
                self.jobs[index].fail(error);
                self.retire();
            }
        }
    }

    /// The thread that runs a step may be that of a job that has no part in it.
    fn catching_panics(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|_| {
            self.engine.reset(self.jobs.iter_mut().map(|job| &mut job.sequence));
            Err(Error::Device("the engine crashed while it computed this text".into()))
        })
    }

    fn run_batch(&mut self) -> Result<()> {
        self.fill_batch();
        let Some(&first) = self.batch.first() else { return Ok(()) };
        let mut others = (1..self.jobs.len()).map(|offset| (first + offset) % self.jobs.len());
        let left_out = others.find(|&index| !self.batch.contains(&index) && self.is_ready(index));
        self.turn = left_out.unwrap_or(first + 1);
        self.batch.sort_unstable();
        for job in members(&mut self.jobs, &self.batch) {
            if let Some(guesser) = &mut job.guesser {
                guesser.keep_up(&mut self.engine, &mut job.sequence);
            }
        }
        // The rows of prompts, and of replies that were left out, come before guesses.
        if left_out.is_none() && self.engine.runner.plan().guessing.is_on() {
            let replies: Option<ArrayVec<_, MAX_SEGMENTS>> =
                members(&mut self.jobs, &self.batch).map(Job::for_guessing).collect();
            if let Some(mut replies) = replies {
                guess_for(&mut self.engine, &mut replies);
            }
        }
        self.engine.step(members(&mut self.jobs, &self.batch).map(|job| &mut job.sequence), None)
    }

    fn fill_batch(&mut self) {
        self.batch.clear();
        let decoding = self.jobs.iter().filter(|job| job.sequence.is_decoding() && job.is_wanted()).count();
        let mut room = BatchRoom::new(&self.engine.runner, decoding);
        for offset in 0..self.jobs.len() {
            let index = (self.turn + offset) % self.jobs.len();
            let runs_alone = self.jobs[index].runs_alone;
            if !self.is_ready(index) || (runs_alone && !self.batch.is_empty()) {
                continue;
            }
            // It joins first, so that a panic while it is scheduled counts against it.
            self.batch.push(index);
            if !self.schedule(index, &mut room) {
                self.batch.pop();
            } else if runs_alone || room.is_full() {
                return;
            }
        }
    }

    fn deliver(&mut self, start: Instant, text: &TextModel) {
        for job in members(&mut self.jobs, &self.batch) {
            job.report_step(&mut self.engine, start);
        }
        let is_sampled = self.sample(text);
        let start = Instant::now();
        if self.catching_panics(Self::accept).and(is_sampled).is_err() {
            self.run_alone_next();
        }
        for job in members(&mut self.jobs, &self.batch) {
            job.add_time(start.elapsed());
        }
    }

    /// Samples along each job's guesses while they are right. Where a job takes a branch whose logits were not computed, the
    /// output head runs again.
    fn sample(&mut self, text: &TextModel) -> Result<()> {
        let mut start = Instant::now();
        loop {
            for member in 0..self.batch.len() {
                let index = self.batch[member];
                if let Err(error) = self.catching_panics(|this| this.jobs[index].deliver(&mut this.engine, start, text))
                {
                    self.jobs[index].fail(error);
                }
            }
            if self.batch.iter().all(|&index| self.jobs[index].wanted_row.is_none()) {
                return Ok(());
            }
            start = Instant::now();
            self.catching_panics(|Self { engine, jobs, batch, .. }| {
                let wanted = members(jobs, batch).filter_map(|job| Some((&job.sequence, job.wanted_row?)));
                engine.score(&wanted.collect::<ArrayVec<_, MAX_SEGMENTS>>())
            })?;
        }
    }

    /// Keeps the guesses that were right.
    fn accept(&mut self) -> Result<()> {
        for job in members(&mut self.jobs, &self.batch) {
            if let Some(guesser) = &mut job.guesser {
                guesser.learn(&self.engine, &job.sequence, job.kept_row);
            }
        }
        if self.batch.iter().all(|&index| self.jobs[index].sequence.guesses.is_empty()) {
            return Ok(());
        }
        let kept = members(&mut self.jobs, &self.batch).map(|job| (&mut job.sequence, job.kept_row));
        self.engine.accept(&mut kept.collect::<ArrayVec<_, MAX_SEGMENTS>>())
    }

    fn retire(&mut self) {
        for index in (0..self.jobs.len()).rev() {
            if self.jobs[index].has_ended() {
                self.jobs.remove(index).finish(&mut self.engine);
                self.turn -= usize::from(index < self.turn);
            }
        }
    }

    /// A job waits for an older one that is computing the same start, so that a shared prompt is computed once.
    fn is_ready(&self, index: usize) -> bool {
        let (job, is_recurrent) = (&self.jobs[index], self.engine.cache.is_recurrent());
        job.is_wanted()
            && !self.jobs[..index].iter().any(|older| job.gains_from(older, is_recurrent) && older.is_wanted())
    }

    /// Returns false if the job must wait for a later batch, or for older jobs to give up their pages.
    fn schedule(&mut self, index: usize, room: &mut BatchRoom) -> bool {
        loop {
            match self.jobs[index].schedule(&mut self.engine, room) {
                Admission::Scheduled => return true,
                Admission::BatchFull => return false,
                Admission::NoPages => match self.victim_for(index) {
                    Some(victim) => self.engine.set_aside(&mut self.jobs[victim].sequence),
                    None => return false,
                },
            }
        }
    }

    /// A job whose caller has stopped reading, or else the youngest of those that came later.
    fn victim_for(&self, index: usize) -> Option<usize> {
        let can_give_way = |other: &usize| !self.batch.contains(other) && self.jobs[*other].sequence.is_open();
        let mut holders = (0..self.jobs.len()).rev().filter(can_give_way);
        holders.clone().find(|&other| !self.jobs[other].is_wanted()).or_else(|| holders.find(|&other| other > index))
    }
}

/// The jobs whose indices are in a `batch`, in the order of their indices.
fn members<'a>(jobs: &'a mut [Job], batch: &[usize]) -> impl Iterator<Item = &'a mut Job> {
    jobs.iter_mut().enumerate().filter(|(index, _)| batch.contains(index)).map(|(_, job)| job)
}
