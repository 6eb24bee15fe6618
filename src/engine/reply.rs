//! A reply as it is written: its tokens become text, reasoning and calls.

use std::collections::VecDeque;
use std::iter::FusedIterator;

use super::draft::Guesser;
use super::event::{Event, FinishReason, Statistics};
use super::generation::{Generation, Sampled};
use super::history::History;
use super::job::{Goal, Job, Output, Ticket};
use super::loaded::Loaded;
use super::progress::Progress;
use super::prompt::Prompt;
use super::reply_options::ReplyOptions;
use crate::kv::Token;
use crate::plan::MAX_TREE_ROWS;
use crate::text::{Ending, Logprobs, Part, ReplyParser, ReplyReader, Sampler, TextModel, TextStream};
use crate::{Cancel, Error, Result};

/// A stream of [`Event`]s that ends with [`Event::Done`] or with an error.
///
/// The model works only inside `next`, of this reply or of another of the model's, so dropping the reply stops it.
#[derive(Debug)]
#[must_use = "the model writes nothing until the reply is iterated"]
pub struct Reply<'a> {
    model: &'a Loaded,
    history: &'a mut History,
    /// The job, until the first event is asked for.
    unsubmitted: Option<Job>,
    /// `None` once the reply has ended or failed.
    ticket: Option<Ticket>,
    stream: TextStream,
    /// Whether the control tokens that mark reasoning and calls are read as text.
    reads_markers: bool,
    parser: ReplyParser,
    cancel: Cancel,
    /// The most tokens to write.
    room: usize,
    cut_call: Option<(String, String)>,
    calls: usize,
    reasoning_tokens: usize,
    most_calls: usize,
    statistics: Statistics,
    logprobs: Vec<Logprobs>,
    ready: VecDeque<Event>,
}

impl<'a> Reply<'a> {
    /// `tokens` are those of the `prompt`, as the cache compares them.
    pub(super) fn new(
        model: &'a Loaded,
        history: &'a mut History,
        prompt: Prompt,
        tokens: Vec<Token>,
        options: &ReplyOptions,
    ) -> Result<Self> {
        prompt.check(model.plan.context)?;
        let ReplyReader { parser, constraint, single_call, drops_leading_space, reads_markers } = prompt.reader;
        let mut named = prompt.tokens.iter().chain(options.extras.logit_bias.iter().map(|(token, _)| token));
        if let Some(token) = named.find(|&&token| token as usize >= model.vocab_size) {
            return Err(Error::InvalidInput(format!("token {token} is not among the model's {}", model.vocab_size)));
        }
        let sampling = options.sampling.as_ref().unwrap_or(&model.text.sampling);
        let mut sampler = Sampler::new(sampling, model.vocab_size)?;
        for &token in &prompt.tokens {
            sampler.observe(token);
        }
        let stream = TextStream::new(&options.stop, drops_leading_space)?;
        let room = options.max_tokens.unwrap_or(usize::MAX).min(model.plan.context - tokens.len());
        let statistics = Statistics { prompt_tokens: tokens.len(), ..Statistics::default() };
        let cancel = options.cancel.clone().unwrap_or_default();
        let mut generation = Box::new(Generation::new(sampler, constraint, options, room, &model.text));
        generation.single_call = single_call;
        if !model.plan.draft.is_empty() && !options.stop.is_empty() {
            generation.stops = Some(TextStream::new(&options.stop, drops_leading_space)?);
        }
        let goal = Goal::Reply(generation);
        let mut sequence = history.replace(tokens, room);
        sequence.checkpoints.extend(model.text.parting_points(&prompt.tokens));
        let (mut job, ticket) = Job::new(sequence, goal, cancel.clone());
        if !model.plan.draft.is_empty() {
            job.sequence.guesses.reserve(MAX_TREE_ROWS);
            job.guesser = Some(Guesser::new(sampling.temperature));
        }
        Ok(Self {
            model,
            history,
            unsubmitted: Some(job),
            ticket: Some(ticket),
            stream,
            reads_markers,
            most_calls: if single_call { 1 } else { usize::MAX },
            parser,
            cancel,
            room,
            cut_call: None,
            calls: 0,
            reasoning_tokens: 0,
            statistics,
            logprobs: Vec::new(),
            ready: VecDeque::new(),
        })
    }

    /// The log-probabilities of the tokens written since the last call, but for one that ended the turn. They are
    /// kept only if [`ReplyOptions::logprobs`] asks for them.
    pub fn take_logprobs(&mut self) -> Vec<Logprobs> {
        std::mem::take(&mut self.logprobs)
    }

    /// See [`ReplyParser::unfinished_call`]. It follows all the events that `try_next` has, once that gives `None`.
    pub(crate) fn unfinished_call(&self) -> Option<(String, String)> {
        self.ticket.as_ref().and_then(|_| self.parser.unfinished_call())
    }

    /// The call that was still unfinished when the reply ended. The events that are left hold its text.
    pub(crate) fn cut_call(&self) -> Option<&(String, String)> {
        self.cut_call.as_ref()
    }

    /// The stop string that ended the reply.
    pub(crate) fn matched_stop(&self) -> Option<&str> {
        self.stream.matched_stop()
    }

    /// How many of the tokens so far were written while the model was reasoning.
    pub(crate) fn reasoning_tokens(&self) -> usize {
        self.reasoning_tokens
    }

    pub(crate) fn written(&self) -> usize {
        self.statistics.reply_tokens
    }

    /// As `next`, but it never runs the model, and so gives `None` for an event that is still to be written too.
    pub(crate) fn try_next(&mut self) -> Option<Result<Event>> {
        while self.ready.is_empty() && self.ticket.is_some() {
            match self.advance() {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => {
                    self.ticket = None;
                    return Some(Err(error));
                }
            }
        }
        self.ready.pop_front().map(Ok)
    }

    /// Runs the model until it has more for this reply, for which `try_next` has just given `None`.
    pub(crate) fn wait(&self) {
        if let Some(ticket) = &self.ticket {
            self.model.wait(ticket);
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        self.ticket.is_none() && self.ready.is_empty()
    }

    /// Takes the job's next output, if there is room for another token, and readies the events that it frees. Returns
    /// false if there is no output yet.
    fn advance(&mut self) -> Result<bool> {
        let Some(ticket) = self.ticket.as_ref().filter(|_| self.statistics.reply_tokens < self.room) else {
            self.end(FinishReason::Length, Ending::Cut);
            return Ok(true);
        };
        self.cancel.check()?;
        if let Some(job) = self.unsubmitted.take() {
            self.model.scheduler.submit(job);
        }
        let Some(output) = ticket.take() else { return Ok(false) };
        match output? {
            Output::Prompt { cached, done, total } => {
                self.statistics.cached_tokens = cached;
                (self.model.on_progress)(Progress::Prompt { done, total });
            }
            Output::Token { sampled, time, was_guessed } => {
                self.statistics.passes += usize::from(!was_guessed);
                let Statistics { reply_tokens, prompt_time, decode_time, .. } = &mut self.statistics;
                let total = if *reply_tokens == 0 { prompt_time } else { decode_time };
                *total += time;
                self.write(sampled);
            }
            Output::Logits(_) => unreachable!("a reply's job samples its logits"),
        }
        Ok(true)
    }

    fn write(&mut self, Sampled { token, logprobs, completes, .. }: Sampled) {
        let text = &self.model.text;
        self.history.push(token);
        self.history.mark_computed();
        self.statistics.reply_tokens += 1;
        self.reasoning_tokens += usize::from(self.parser.is_reasoning());
        self.logprobs.extend(logprobs);
        if text.tokenizer.ends_reply(token.id) {
            self.end(FinishReason::Stop, Ending::Turn);
            return;
        }
        let met_stop_string = self.read(text, token.id);
        if met_stop_string || completes || self.calls == self.most_calls {
            self.end(FinishReason::Stop, Ending::Cut);
        }
    }

    /// Readies the events that `token` frees. Returns whether a stop string came.
    fn read(&mut self, text: &TextModel, token: u32) -> bool {
        let marker = text.marker(token).filter(|_| self.reads_markers);
        let bytes = marker.map_or_else(|| text.tokenizer.token_bytes(token), |marker| marker.spelling.as_bytes());
        let (shown, stopped) = if bytes.is_empty() {
            self.stream.push_control(text.tokenizer.spelling(token))
        } else {
            self.stream.push(bytes)
        };
        self.parser.push(shown.as_bytes());
        if let Some(marker) = marker {
            self.parser.mark(marker, self.stream.held_bytes());
        }
        self.take_parts();
        stopped
    }

    fn take_parts(&mut self) {
        while let Some(part) = self.parser.next_part() {
            match part {
                _ if self.calls == self.most_calls => {}
                Part::Text(text) => self.ready.push_back(Event::Text(text)),
                Part::Reasoning(text) => self.ready.push_back(Event::Reasoning(text)),
                Part::Call(call) => {
                    self.calls += 1;
                    self.ready.push_back(Event::ToolCall(call));
                }
                Part::AnswerBegins | Part::CallBegins => {}
            }
        }
    }

    fn end(&mut self, reason: FinishReason, ending: Ending) {
        self.parser.push(self.stream.finish().as_bytes());
        let unfinished = self.parser.unfinished_call();
        let calls_before = self.calls;
        self.parser.end(ending);
        self.take_parts();
        self.cut_call = unfinished.filter(|_| self.calls == calls_before);
        let reason = if reason == FinishReason::Stop && self.calls > 0 { FinishReason::ToolCalls } else { reason };
        self.ready.push_back(Event::Done { reason, statistics: self.statistics });
        self.ticket = None;
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Result<Event>> {
        loop {
            let event = self.try_next();
            if event.is_some() || self.is_over() {
                return event;
            }
            self.wait();
        }
    }
}

impl FusedIterator for Reply<'_> {}
