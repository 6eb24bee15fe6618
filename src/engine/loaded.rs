//! What a model's handles, sessions and replies all share.

use std::fmt;

use super::growth::Growth;
use super::info::ModelInfo;
use super::job::Ticket;
use super::placement::Plan;
use super::progress::OnProgress;
use super::scheduler::Scheduler;
use super::step::Engine;
use super::turns::SharedScheduler;
use crate::Result;
use crate::model::Weights;
use crate::text::TextModel;

pub(super) struct Loaded {
    pub scheduler: SharedScheduler,
    pub text: TextModel,
    /// The length of a row of logits.
    pub vocab_size: usize,
    /// Whether a decoded token differs from the same token in a prompt.
    pub has_sketches: bool,
    /// As the model was first loaded, but with the context that it can grow to.
    pub plan: Plan,
    pub info: ModelInfo,
    /// See [`Weights::fingerprint`].
    pub fingerprint: u32,
    pub on_progress: OnProgress,
}

impl Loaded {
    pub(super) fn new(
        engine: Engine,
        growth: Option<Growth>,
        weights: &Weights,
        text: TextModel,
        on_progress: OnProgress,
    ) -> Result<Self> {
        let mut plan = Plan::new(engine.summary());
        plan.context = growth.as_ref().map_or(plan.context, Growth::limit);
        Ok(Self {
            info: ModelInfo::new(weights, &text),
            fingerprint: weights.fingerprint()?,
            vocab_size: engine.runner.config().vocab_size,
            has_sketches: engine.has_sketches(),
            plan,
            scheduler: SharedScheduler::new(Scheduler::new(engine, growth)),
            text,
            on_progress,
        })
    }

    pub(super) fn wait(&self, ticket: &Ticket) {
        self.scheduler.wait(ticket, &self.text);
    }
}

impl fmt::Debug for Loaded {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Model").field("context", &self.plan.context).finish_non_exhaustive()
    }
}
