//! A reply as it is written: compute, sample, show.

use std::fmt;
use std::iter::FusedIterator;
use std::time::{Duration, Instant};

use super::{Network, Progress, Prompt, Session};
use crate::text::{Sampler, Sampling, TextStream};
use crate::{Cancel, Result};

/// How a reply is written, and when it ends.
///
/// ```
/// let mut options = emberline::ReplyOptions::default();
/// options.max_tokens = Some(200);
/// options.stop.push("\n\n".into());
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ReplyOptions {
    /// The most tokens to write. Default: `None`, as many as the context has room for.
    pub max_tokens: Option<usize>,
    /// How tokens are chosen. Default: `None`, for [`Model::sampling`](crate::Model::sampling).
    pub sampling: Option<Sampling>,
    /// The reply ends where one of these would start. Default: none.
    pub stop: Vec<String>,
    /// Never chooses a token that ends the model's turn. Default: `false`.
    pub ignore_eos: bool,
    /// Lets another thread end the reply, within a token or a chunk of the prompt. Default: `None`.
    pub cancel: Option<Cancel>,
}

/// What a [`Reply`] yields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The next piece of the reply: whole characters, and at least one.
    Text(String),
    /// The reply is complete. This is the last event.
    #[non_exhaustive]
    Done {
        /// Why it ended.
        reason: FinishReason,
        /// What it took.
        statistics: Statistics,
    },
}

/// Why a reply ended. Displays as `stop` or `length`, as in OpenAI's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, or wrote a stop string.
    Stop,
    /// The reply reached [`ReplyOptions::max_tokens`], or filled the context.
    Length,
}

impl fmt::Display for FinishReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Stop => "stop",
            Self::Length => "length",
        })
    }
}

/// What a reply took. The times leave out waiting, whether for the caller or for other sessions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those of them that were in the cache, and so were not computed.
    pub cached_tokens: usize,
    /// Tokens written, counting the one that ended the turn.
    pub reply_tokens: usize,
    /// The time to the reply's first token.
    pub prompt_time: Duration,
    /// The time for all its other tokens.
    pub decode_time: Duration,
}

/// A stream of [`Event`]s that ends with [`Event::Done`] or with an error.
///
/// The model works only inside `next`, so dropping the reply stops it.
#[derive(Debug)]
#[must_use = "the model writes nothing until the reply is iterated"]
pub struct Reply<'a> {
    session: &'a mut Session,
    sampler: Sampler,
    stream: TextStream,
    ignore_eos: bool,
    cancel: Cancel,
    /// The most tokens to write.
    room: usize,
    statistics: Statistics,
    state: State,
}

#[derive(Clone, Copy, Debug)]
enum State {
    Writing,
    /// Text that was held back is still to be shown.
    Ended(FinishReason),
    Flushed(FinishReason),
    Over,
}

impl<'a> Reply<'a> {
    /// `prompt` fits the context.
    pub(super) fn new(session: &'a mut Session, prompt: &Prompt, options: &ReplyOptions) -> Result<Self> {
        let model = &session.model.shared;
        let mut sampler = Sampler::new(options.sampling.as_ref().unwrap_or(&model.text.sampling), model.vocabulary)?;
        prompt.tokens.iter().for_each(|&token| sampler.observe(token));
        let stream = TextStream::new(&options.stop, prompt.drop_leading_space)?;
        let room = options.max_tokens.unwrap_or(usize::MAX).min(model.plan.context - prompt.tokens.len());
        session.tokens.clone_from(&prompt.tokens);
        session.tokens.reserve(room);
        let statistics = Statistics { prompt_tokens: prompt.tokens.len(), ..Statistics::default() };
        Ok(Self {
            session,
            sampler,
            stream,
            ignore_eos: options.ignore_eos,
            cancel: options.cancel.clone().unwrap_or_default(),
            room,
            statistics,
            state: State::Writing,
        })
    }

    /// Writes one more token, if there is room, and returns the text that it frees.
    fn write(&mut self) -> Result<&str> {
        if self.statistics.reply_tokens == self.room {
            self.state = State::Ended(FinishReason::Length);
            return Ok("");
        }
        let model = self.session.model.clone();
        let token = model.shared.compute(|network| self.choose(network))?;
        self.sampler.observe(token);
        self.session.tokens.push(token);
        self.statistics.reply_tokens += 1;

        let tokenizer = &self.session.model.shared.text.tokenizer;
        let (text, stopped) =
            if tokenizer.ends_reply(token) { ("", true) } else { self.stream.push(tokenizer.token_bytes(token)) };
        if stopped {
            self.state = State::Ended(FinishReason::Stop);
        }
        Ok(text)
    }

    fn choose(&mut self, network: &mut Network) -> Result<u32> {
        let (model, tokens) = (&self.session.model.shared, &self.session.tokens);
        self.cancel.check()?;
        let start = Instant::now();
        let is_first = self.statistics.reply_tokens == 0;
        network.mark_prompt(self.statistics.prompt_tokens);
        let fresh = network.keep_prefix(tokens);
        if is_first {
            self.statistics.cached_tokens = tokens.len() - fresh.len();
        }
        let banned = if self.ignore_eos { model.text.tokenizer.end_tokens() } else { &[] };
        network.append(fresh, self.sampler.shortlist_will_do(banned), &mut |done, total| {
            if is_first {
                (model.on_progress)(Progress::Prompt { done, total });
            }
            self.cancel.check()
        })?;
        let token = network.sample(&mut self.sampler, banned)?;
        let time = if is_first { &mut self.statistics.prompt_time } else { &mut self.statistics.decode_time };
        *time += start.elapsed();
        Ok(token)
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Result<Event>> {
        loop {
            let text = match self.state {
                State::Writing => self.write(),
                State::Ended(reason) => {
                    self.state = State::Flushed(reason);
                    Ok(self.stream.finish())
                }
                State::Flushed(reason) => {
                    self.state = State::Over;
                    return Some(Ok(Event::Done { reason, statistics: self.statistics }));
                }
                State::Over => return None,
            };
            match text {
                Ok("") => {}
                Ok(text) => return Some(Ok(Event::Text(text.to_owned()))),
                Err(error) => {
                    self.state = State::Over;
                    return Some(Err(error));
                }
            }
        }
    }
}

impl FusedIterator for Reply<'_> {}
