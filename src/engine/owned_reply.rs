//! A reply that is written on a thread of its own, for applications that must not wait.

use std::future::poll_fn;
use std::iter::FusedIterator;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::thread::{self, JoinHandle};

use futures_channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures_core::Stream;

use super::event::Event;
use super::reply::Reply;
use super::reply_options::ReplyOptions;
use super::session::Session;
use crate::Result;
use crate::text::{Logprobs, Message};

/// An event, with the log-probabilities of the tokens that were written since the one before.
type Delivery = (Result<Event>, Vec<Logprobs>);

/// The events of a [`Reply`], both as an iterator and as a `Stream` that needs no runtime.
///
/// [`Session::into_chat`] makes one. The model writes on whether or not the events are read. Dropping the reply stops
/// it, within a token or a chunk of the prompt, and does not wait for that.
#[derive(Debug)]
#[must_use = "dropping the reply stops it"]
pub struct OwnedReply {
    deliveries: UnboundedReceiver<Delivery>,
    logprobs: Vec<Logprobs>,
    writer: JoinHandle<Session>,
}

impl Session {
    /// As [`chat`](Self::chat), for an application that must not wait: the reply is written on a thread of its own, and
    /// owns the session until [`OwnedReply::into_session`]. Any error is the reply's last item.
    pub fn into_chat(self, messages: Vec<Message>, options: ReplyOptions) -> OwnedReply {
        OwnedReply::start(self, move |session| session.chat(&messages, &options))
    }

    /// As [`into_chat`](Self::into_chat), for what [`complete`](Self::complete) does.
    pub fn into_completion(self, text: String, options: ReplyOptions) -> OwnedReply {
        OwnedReply::start(self, move |session| session.complete(&text, &options))
    }
}

impl OwnedReply {
    fn start(mut session: Session, begin: impl FnOnce(&mut Session) -> Result<Reply> + Send + 'static) -> Self {
        let (sender, deliveries) = mpsc::unbounded();
        let writer = thread::spawn(move || {
            match begin(&mut session) {
                Ok(reply) => forward(reply, &sender),
                Err(error) => drop(sender.unbounded_send((Err(error), Vec::new()))),
            }
            session
        });
        Self { deliveries, logprobs: Vec::new(), writer }
    }

    /// Takes the next event if there is one, or else has the `context`'s waker called when there is. This is the
    /// `Stream`'s method, for an application that has no use for that trait.
    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        let delivery = ready!(Pin::new(&mut self.deliveries).poll_next(context));
        Poll::Ready(delivery.map(|(event, logprobs)| {
            self.logprobs.extend(logprobs);
            event
        }))
    }

    /// As [`Reply::take_logprobs`], for the events that have been taken.
    pub fn take_logprobs(&mut self) -> Vec<Logprobs> {
        std::mem::take(&mut self.logprobs)
    }

    /// Stops the reply if it is still being written, waits for that, and gives the session back. Its tokens include
    /// those whose events were not read.
    pub fn into_session(self) -> Session {
        drop(self.deliveries);
        self.writer.join().unwrap_or_else(|panic| resume_unwind(panic))
    }
}

fn forward(mut reply: Reply, sender: &UnboundedSender<Delivery>) {
    while !sender.is_closed() && !reply.is_over() {
        match reply.try_next() {
            Some(event) => drop(sender.unbounded_send((event, reply.take_logprobs()))),
            None => reply.wait(),
        }
    }
}

impl Stream for OwnedReply {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        self.poll_event(context)
    }
}

impl Iterator for OwnedReply {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Result<Event>> {
        pollster::block_on(poll_fn(|context| self.poll_event(context)))
    }
}

impl FusedIterator for OwnedReply {}
