//! What a reply yields.

use std::fmt;
use std::time::Duration;

use serde_json::{Value, json};

use crate::text::ToolCall;

/// What a [`Reply`](crate::Reply) yields.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(tag = "type", content = "data", rename_all = "snake_case")]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Those of them that were in the cache, and so were not computed.
    pub cached_tokens: usize,
    /// Tokens written, counting the one that ended the turn.
    pub reply_tokens: usize,
    /// The passes of the model that wrote them. They are fewer where it guessed ahead.
    #[serde(default)]
    pub passes: usize,
    /// The time to the reply's first token.
    pub prompt_time: Duration,
    /// The time for all its other tokens.
    pub decode_time: Duration,
}

impl Statistics {
    /// The object `timings` of llama.cpp's server. A speed that was not measured is null.
    pub(crate) fn timings(&self) -> Value {
        let &Self { prompt_tokens, cached_tokens, reply_tokens, passes, prompt_time, decode_time } = self;
        let fresh = prompt_tokens - cached_tokens;
        json!({
            "cache_n": cached_tokens,
            "prompt_n": fresh,
            "prompt_ms": prompt_time.as_secs_f64() * 1e3,
            "prompt_per_second": per_second(fresh, prompt_time),
            "predicted_n": reply_tokens,
            "predicted_ms": decode_time.as_secs_f64() * 1e3,
            "predicted_per_second": self.decode_speed(),
            "passes": passes,
        })
    }

    /// The first token comes with the prompt.
    fn decode_speed(&self) -> Option<f64> {
        per_second(self.reply_tokens.saturating_sub(1), self.decode_time)
    }

    /// One line for a log.
    pub(crate) fn summary(&self) -> String {
        let at = |speed: Option<f64>| speed.map(|speed| format!(" at {speed:.1} tokens/s")).unwrap_or_default();
        let &Self { prompt_tokens, cached_tokens, reply_tokens, passes, prompt_time, .. } = self;
        let fresh = prompt_tokens - cached_tokens;
        let new = if cached_tokens > 0 { format!(", {fresh} new") } else { String::new() };
        let (reading, writing) = (at(per_second(fresh, prompt_time)), at(self.decode_speed()));
        let yielded = reply_tokens as f64 / passes as f64;
        let guessed = if passes < reply_tokens { format!(", {yielded:.2} a pass") } else { String::new() };
        format!("prompt: {prompt_tokens} tokens{new}{reading}; reply: {reply_tokens} tokens{writing}{guessed}")
    }
}

fn per_second(tokens: usize, time: Duration) -> Option<f64> {
    (!time.is_zero()).then(|| tokens as f64 / time.as_secs_f64())
}
