//! What a reply yields.

use std::fmt;
use std::time::Duration;

use crate::text::ToolCall;

/// What a [`Reply`](crate::Reply) yields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The next piece of the answer: whole characters, and at least one.
    Text(String),
    /// The next piece of what a reasoning model thinks before it answers, in a chat.
    Reasoning(String),
    /// A whole call of one of the [`tools`](crate::ReplyOptions::tools).
    ToolCall(ToolCall),
    /// The reply is complete. This is the last event.
    #[non_exhaustive]
    Done {
        /// Why it ended.
        reason: FinishReason,
        /// What it took.
        statistics: Statistics,
    },
}

/// Why a reply ended. Displays as `stop`, `length` or `tool_calls`, as in OpenAI's API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, wrote a stop string, or completed its JSON.
    Stop,
    /// The reply reached [`max_tokens`](crate::ReplyOptions::max_tokens), or filled the context.
    Length,
    /// The model waits for the results of its tool calls.
    ToolCalls,
}

impl fmt::Display for FinishReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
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

impl Statistics {
    /// One line for a log.
    pub(crate) fn summary(&self) -> String {
        let speed = |tokens: usize, time: Duration| match time {
            Duration::ZERO => String::new(),
            _ => format!(" at {:.1} tokens/s", tokens as f64 / time.as_secs_f64()),
        };
        let &Self { prompt_tokens, cached_tokens, reply_tokens, prompt_time, decode_time } = self;
        let fresh = prompt_tokens - cached_tokens;
        let (new, reading) =
            (if cached_tokens > 0 { format!(", {fresh} new") } else { String::new() }, speed(fresh, prompt_time));
        // The first token comes with the prompt.
        let writing = speed(reply_tokens.saturating_sub(1), decode_time);
        format!("prompt: {prompt_tokens} tokens{new}{reading}; reply: {reply_tokens} tokens{writing}")
    }
}
