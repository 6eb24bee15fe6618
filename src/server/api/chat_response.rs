//! What the model writes for a request, as OpenAI's completions, whole or in chunks.

use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::LogprobsJson;
use super::request::{Endpoint, Job};
use super::responder::{Frame, Responder, random_id};
use crate::server::now;
use crate::text::{Logprobs, TextModel};
use crate::{Event, FinishReason, Reply, Statistics, ToolCall};

/// Gathers a request's events, and turns them into JSON.
pub(super) struct ChatResponder {
    endpoint: Endpoint,
    head: Head,
    wants_logprobs: bool,
    streams: bool,
    streams_usage: bool,
    choices: Vec<Choice>,
}

/// The fields that every object of a response starts with.
#[derive(Serialize)]
struct Head {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
}

/// What has not been sent yet of one choice.
#[derive(Default)]
struct Choice {
    text: String,
    reasoning: String,
    calls: Vec<ToolCall>,
    logprobs: Vec<Logprobs>,
    reason: Option<FinishReason>,
    sent_calls: usize,
    /// The characters in the tokens whose log-probabilities have been sent.
    sent_characters: usize,
}

#[derive(Serialize)]
struct ObjectJson<'a> {
    #[serde(flatten)]
    head: &'a Head,
    choices: Vec<ChoiceJson<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Value>,
}

#[derive(Serialize)]
struct ChoiceJson<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content<'a>,
    logprobs: Option<LogprobsJson<'a>>,
    finish_reason: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content<'a> {
    Message(Value),
    Delta(Value),
    Text(&'a str),
}

impl ChatResponder {
    pub(super) fn new(model_name: &str, job: &Job) -> Self {
        let (prefix, object) = match (job.endpoint, job.streams) {
            (Endpoint::Chat, false) => ("chatcmpl", "chat.completion"),
            (Endpoint::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            _ => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{}", random_id());
        Self {
            endpoint: job.endpoint,
            head: Head { id, object, created: now(), model: model_name.into() },
            wants_logprobs: job.options.logprobs.is_some(),
            streams: job.streams,
            streams_usage: job.streams_usage,
            choices: (0..job.choices()).map(|_| Choice::default()).collect(),
        }
    }

    /// What a choice has gained since its last chunk.
    fn chunk(&mut self, index: usize, timings: Option<Value>, text: &TextModel) -> Frame {
        let json = self.choice(index, text);
        let sent = &self.choices[index];
        let rest = Choice {
            sent_calls: sent.sent_calls + sent.calls.len(),
            sent_characters: sent.sent_characters + json.logprobs.as_ref().map_or(0, LogprobsJson::characters),
            ..Choice::default()
        };
        let chunk = self.object(vec![json], None, timings);
        self.choices[index] = rest;
        chunk
    }

    fn object(&self, choices: Vec<ChoiceJson>, usage: Option<Value>, timings: Option<Value>) -> Frame {
        let usage = usage.or(self.streams_usage.then_some(Value::Null));
        let object = ObjectJson { head: &self.head, choices, usage, timings };
        Frame::unnamed(serde_json::to_string(&object).expect("every key is a string"))
    }

    fn choice<'a>(&'a self, index: usize, text: &'a TextModel) -> ChoiceJson<'a> {
        let choice = &self.choices[index];
        let content = match self.endpoint {
            Endpoint::Chat if self.streams => Content::Delta(self.message(choice, json!({}))),
            Endpoint::Chat => {
                let content = if choice.calls.is_empty() { Some("") } else { None };
                Content::Message(
                    self.message(choice, json!({"role": "assistant", "content": content, "refusal": null})),
                )
            }
            _ => Content::Text(&choice.text),
        };
        let logprobs =
            LogprobsJson { endpoint: self.endpoint, text, tokens: &choice.logprobs, offset: choice.sent_characters };
        let finish_reason = choice.reason.map(|reason| reason.to_string());
        ChoiceJson { index, content, logprobs: self.wants_logprobs.then_some(logprobs), finish_reason }
    }

    /// Adds what `choice` holds to `message`.
    fn message(&self, choice: &Choice, mut message: Value) -> Value {
        if !choice.text.is_empty() {
            message["content"] = choice.text.as_str().into();
        }
        if !choice.reasoning.is_empty() {
            message["reasoning_content"] = choice.reasoning.as_str().into();
        }
        let mut calls = Vec::new();
        for (index, ToolCall { id, name, arguments }) in (choice.sent_calls..).zip(&choice.calls) {
            let mut call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
            if self.streams {
                call["index"] = index.into();
            }
            calls.push(call);
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }
}

impl Responder for ChatResponder {
    fn opening(&mut self) -> Vec<Frame> {
        if !self.streams || self.endpoint != Endpoint::Chat {
            return Vec::new();
        }
        let chunk = |index| {
            let content = Content::Delta(json!({"role": "assistant", "content": ""}));
            self.object(vec![ChoiceJson { index, content, logprobs: None, finish_reason: None }], None, None)
        };
        (0..self.choices.len()).map(chunk).collect()
    }

    /// The last choice's last chunk is left for `ending`.
    fn add(&mut self, index: usize, event: Event, reply: &mut Reply, text: &TextModel) -> Vec<Frame> {
        let is_held = index + 1 == self.choices.len() && matches!(event, Event::Done { .. });
        let choice = &mut self.choices[index];
        choice.logprobs.extend(reply.take_logprobs());
        match event {
            Event::Text(text) => choice.text += &text,
            Event::Reasoning(text) => choice.reasoning += &text,
            Event::ToolCall(call) => choice.calls.push(call),
            Event::Done { reason, .. } => choice.reason = Some(reason),
        }
        if self.streams && !is_held { vec![self.chunk(index, None, text)] } else { Vec::new() }
    }

    fn ending(&mut self, statistics: &Statistics, text: &TextModel) -> Vec<Frame> {
        let &Statistics { prompt_tokens, cached_tokens, reply_tokens, .. } = statistics;
        let usage = json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": prompt_tokens + reply_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        });
        let (last, timings) = (self.choices.len() - 1, Some(statistics.timings()));
        if !self.streams {
            let choices = (0..=last).map(|index| self.choice(index, text)).collect();
            vec![self.object(choices, Some(usage), timings)]
        } else if self.streams_usage {
            vec![self.chunk(last, None, text), self.object(Vec::new(), Some(usage), timings)]
        } else {
            vec![self.chunk(last, timings, text)]
        }
    }

    fn start_afresh(&mut self) {
        self.choices.fill_with(Choice::default);
    }
}
