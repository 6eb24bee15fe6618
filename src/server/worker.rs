//! Writes a request's choices, and sends them to its connection.

use std::sync::{Arc, Weak};

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Server;
use super::api::{Frame, Job, Responder};
use super::failure::{Failure, Outcome};
use super::fields::{Field, parse_body};
use super::leases::Lease;
use super::model_slot::LoadedModel;
use super::request_log::LogEntry;
use super::uploads::Upload;
use crate::kv::Scope;
use crate::{Cancel, Error, Event, FinishReason, Reply, Session, Statistics};

/// A request that has been checked, and has a place in the queue.
pub(super) struct Admitted {
    pub job: Job,
    /// The model whose tokens `job` is in. For any other, the body is parsed again.
    pub parsed_for: Weak<LoadedModel>,
    pub held: Holdings,
}

/// What a request holds until it has been answered.
pub(super) struct Holdings {
    pub body: Upload,
    pub place: OwnedSemaphorePermit,
    pub lease: Lease,
}

pub(super) enum Update {
    Frame(Frame),
    End(Outcome<()>),
}

/// A request on the thread that computes it.
pub(super) struct Worker {
    pub server: Arc<Server>,
    /// A turn for each reply that the server writes. The request has one, and takes more for its other choices.
    pub turns: Arc<Semaphore>,
    pub request: Admitted,
    pub responder: Box<dyn Responder>,
    /// Unbounded, so that a slow reader never holds up the model. The context bounds a reply.
    pub updates: UnboundedSender<Update>,
    pub cancel: Cancel,
    pub entry: Arc<LogEntry>,
    /// Whether the client has been sent any of what the model wrote.
    pub has_sent: bool,
    /// The sum over the finished choices, in which each prompt counts once.
    pub usage: Statistics,
    /// Why the choice that was finished last has ended.
    pub reason: Option<FinishReason>,
}

impl Worker {
    pub(super) fn run(mut self, turn: OwnedSemaphorePermit) {
        let written = self.write_with_a_working_model();
        drop(turn);
        let ending = written.map(|loaded| {
            self.entry.note(self.usage.summary());
            if let Some(reason) = self.reason {
                self.entry.note(reason.to_string());
            }
            self.responder.ending(&self.usage, loaded.model.text())
        });
        // The end waits until the place is free, so that a client's next request finds room.
        drop(self.request.held.place);
        let outcome = ending.map(|frames| {
            for frame in frames {
                let _ = self.updates.send(Update::Frame(frame));
            }
        });
        let _ = self.updates.send(Update::End(outcome));
    }

    /// Starts afresh, once, if the model breaks before the client has been sent anything. Returns the model that wrote.
    fn write_with_a_working_model(&mut self) -> Outcome<Arc<LoadedModel>> {
        let mut may_retry = true;
        loop {
            let loaded = self.server.model.get(*self.request.held.lease)?;
            if self.request.parsed_for.as_ptr() != Arc::as_ptr(&loaded) {
                let body = parse_body(&self.request.held.body.to_vec())?;
                self.request.job = Job::parse(&loaded, self.request.job.endpoint, &Field::root(&body))?;
            }
            let failure = match self.write(&loaded) {
                Ok(()) => return Ok(loaded),
                Err(Error::Cancelled) => return Err(Error::Cancelled.into()),
                Err(error) => Failure::from(error),
            };
            let is_broken = failure.is_servers_fault() && loaded.is_broken();
            if !is_broken || self.has_sent || !may_retry {
                return Err(failure);
            }
            may_retry = false;
            self.responder.start_afresh();
            self.usage = Statistics::default();
        }
    }

    /// Writes every choice, as many at once as there are free turns. It sends all of a stream but its ending.
    fn write(&mut self, loaded: &LoadedModel) -> crate::Result<()> {
        let mut sessions = self.sessions(loaded);
        let mut unstarted = sessions.iter_mut().enumerate().peekable();
        let (mut replies, mut more_turns) = (Vec::new(), Vec::new());
        while unstarted.peek().is_some() || !replies.is_empty() {
            while unstarted.peek().is_some() {
                if !replies.is_empty() {
                    // One turn is left free, so that a request that comes later need not wait for these choices.
                    let Ok(mut two) = self.turns.clone().try_acquire_many_owned(2) else { break };
                    more_turns.extend(two.split(1));
                }
                replies.extend(unstarted.next().map(|(choice, session)| self.start(choice, session)).transpose()?);
            }
            for (choice, reply) in &mut replies {
                self.send_events(*choice, reply, loaded)?;
            }
            replies.retain(|(_, reply)| !reply.is_over());
            more_turns.truncate(replies.len().saturating_sub(1));
            // The oldest never has to wait for the others' pages.
            if let Some((_, oldest)) = replies.first() {
                oldest.wait();
            }
        }
        Ok(())
    }

    /// One for each choice. Those of a prompt share its pages, even if no other request may.
    fn sessions(&self, loaded: &LoadedModel) -> Vec<Session> {
        let (job, mut sessions) = (&self.request.job, Vec::new());
        for _ in &job.prompts {
            let scope = if self.server.settings.reuses_prefixes && job.reuses_prefix {
                job.cache_salt.as_deref().map_or(Scope::Common, Scope::salted)
            } else {
                Scope::private()
            };
            sessions.extend((0..job.samples).map(|_| loaded.model.session_in(scope)));
        }
        sessions
    }

    fn start<'a>(&self, choice: usize, session: &'a mut Session) -> crate::Result<(usize, Reply<'a>)> {
        let job = &self.request.job;
        let mut options = job.options.clone();
        options.cancel = Some(self.cancel.clone());
        if let Some(sampling) = &mut options.sampling
            && let Some(seed) = &mut sampling.seed
        {
            *seed = seed.wrapping_add((choice % job.samples) as u64);
        }
        Ok((choice, session.reply(job.prompts[choice / job.samples].clone(), &options)?))
    }

    /// Passes on what the model has written of a choice so far.
    fn send_events(&mut self, choice: usize, reply: &mut Reply, loaded: &LoadedModel) -> crate::Result<()> {
        while let Some(event) = reply.try_next() {
            let event = event.inspect_err(|_| self.entry.note(format!("stopped after {} tokens", reply.written())))?;
            if let Event::Done { reason, statistics } = &event {
                self.reason = Some(*reason);
                self.count(choice, statistics);
            }
            let frames = self.responder.add(choice, event, reply, loaded.model.text());
            self.send(frames);
        }
        let frames = self.responder.peek(reply);
        self.send(frames);
        Ok(())
    }

    fn send(&mut self, frames: Vec<Frame>) {
        for frame in frames {
            let _ = self.updates.send(Update::Frame(frame));
            self.has_sent = true;
        }
    }

    fn count(&mut self, choice: usize, statistics: &Statistics) {
        self.server.metrics.add(statistics);
        self.usage.reply_tokens += statistics.reply_tokens;
        self.usage.passes += statistics.passes;
        self.usage.decode_time += statistics.decode_time;
        if choice.is_multiple_of(self.request.job.samples) {
            self.usage.prompt_tokens += statistics.prompt_tokens;
            self.usage.cached_tokens += statistics.cached_tokens;
            self.usage.prompt_time += statistics.prompt_time;
        } else {
            self.usage.decode_time += statistics.prompt_time;
        }
    }
}
