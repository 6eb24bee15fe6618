//! The fields that both kinds of request share, and the request for a plain completion.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Server;
use super::failure::{Failure, Outcome};
use crate::engine::Prompt;
use crate::text::decode_text_file;
use crate::{ReplyOptions, Sampling};

/// Replies to one request, which holds the model for all of them.
const MAX_CHOICES: usize = 64;
const MAX_STOPS: usize = 64;
const MAX_TOP_LOGPROBS: usize = 20;
/// OpenAI's default for plain text, which has no turn to end.
const COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Endpoint {
    Chat,
    Completion,
}

/// A request that has been checked, and can only fail by the model's fault.
pub(super) struct Job {
    /// At least one.
    pub prompts: Vec<Prompt>,
    /// Replies to each prompt.
    pub samples: usize,
    pub options: ReplyOptions,
    pub streams: bool,
    pub streams_usage: bool,
}

/// A field that is null counts as left out, and an unknown one is ignored.
#[derive(Deserialize)]
struct Common {
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    n: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    stop: Option<Value>,
    seed: Option<i128>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    repeat_penalty: Option<f32>,
    repetition_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<String, f32>>,
    ignore_eos: Option<bool>,
    response_format: Option<ResponseFormat>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject { schema: Option<Value> },
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Option<Value>,
}

#[derive(Deserialize)]
struct Completion {
    prompt: Value,
    logprobs: Option<usize>,
}

impl Job {
    pub(super) fn read(server: &Server, endpoint: Endpoint, body: &[u8]) -> Outcome<Self> {
        let body = &parse_body(body)?;
        let common: Common = fields(body)?;
        let (samples, mut options) = (common.n.unwrap_or(1), common.options(&server.settings.defaults)?);
        if !(1..=MAX_CHOICES).contains(&samples) {
            return Err(Failure::in_field("n", format_args!("give a number from 1 to {MAX_CHOICES}")));
        }
        let prompts = match endpoint {
            Endpoint::Chat => vec![super::chat_request::read(server, body, &mut options)?],
            Endpoint::Completion => read_completion(server, body, samples, &mut options)?,
        };
        // A reply checks its options as it is made, and computes nothing until it is iterated.
        for prompt in &prompts {
            drop(server.model.session()?.reply(prompt.clone(), &options)?);
        }
        let streams_usage = common.stream_options.and_then(|it| it.include_usage).unwrap_or(false);
        Ok(Self { prompts, samples, options, streams: common.stream.unwrap_or(false), streams_usage })
    }
}

fn parse_body(body: &[u8]) -> Outcome<Value> {
    let refuse = |fault| Failure::new(StatusCode::BAD_REQUEST, "invalid_json", fault);
    let text = decode_text_file(body).map_err(|error| refuse(error.to_string()))?;
    let body = serde_json::from_str(&text).map_err(|error| refuse(format!("the body is not JSON: {error}")))?;
    let Value::Object(mut fields) = body else { return Err(refuse("the body must be a JSON object".into())) };
    // Some languages write every number with a point, as in `"max_tokens": 100.0`.
    for value in fields.values_mut().filter(|value| value.is_f64()) {
        if let Some(whole) = value.as_f64().filter(|&number| number == number as i64 as f64) {
            *value = (whole as i64).into();
        }
    }
    Ok(fields.into())
}

pub(super) fn fields<T: DeserializeOwned>(body: &Value) -> Outcome<T> {
    serde_path_to_error::deserialize(body).map_err(|error| match error.path().iter().next() {
        Some(_) => Failure::in_field(error.path().to_string(), error.inner()),
        None => Failure::new(StatusCode::BAD_REQUEST, "missing_required_parameter", error.inner().to_string()),
    })
}

/// To ignore one of these would give another reply than was asked for.
pub(super) fn refuse_unless_default(body: &Value, defaults: &[(&str, Value)]) -> Outcome<()> {
    match defaults.iter().find(|(name, default)| !body[name].is_null() && body[name] != *default) {
        Some((name, _)) => Err(Failure::in_field(*name, "this is not supported: leave it out")),
        None => Ok(()),
    }
}

pub(super) fn top_logprobs(field: &str, count: usize) -> Outcome<usize> {
    if count > MAX_TOP_LOGPROBS {
        return Err(Failure::in_field(field, format_args!("give a number from 0 to {MAX_TOP_LOGPROBS}")));
    }
    Ok(count)
}

/// Refuses a huge text that cannot fit, without the seconds and the memory that counting its tokens would take.
pub(super) fn check_length(server: &Server, bytes: usize, kept: &[&str]) -> Outcome<()> {
    let context = server.model.plan().context;
    server.model.text().tokenizer.surely_too_long(bytes, kept, context).map_or(Ok(()), |it| Err(Failure::too_long(it)))
}

impl Common {
    fn options(&self, defaults: &ReplyOptions) -> Outcome<ReplyOptions> {
        let mut options = defaults.clone();
        options.max_tokens = self.max_completion_tokens.or(self.max_tokens).or(defaults.max_tokens);
        options.ignore_eos = self.ignore_eos.unwrap_or(defaults.ignore_eos);
        options.sampling = Some(self.sampling(defaults.sampling.clone().unwrap_or_default()));
        options.stop.extend(self.stops()?);
        options.json_schema = self.response_format.as_ref().and_then(|format| match format {
            ResponseFormat::Text => None,
            ResponseFormat::JsonObject { schema }
            | ResponseFormat::JsonSchema { json_schema: NamedSchema { schema } } => {
                Some(schema.as_ref().map_or_else(|| json!({"type": "object"}).to_string(), Value::to_string))
            }
        });
        for (token, &bias) in self.logit_bias.iter().flatten() {
            let token = token.parse().ok().filter(|_| bias.abs() <= 100.0);
            let wrong = || Failure::in_field("logit_bias", "give tokens' ids, each with a bias from -100 to 100");
            options.extras.logit_bias.push((token.ok_or_else(wrong)?, bias));
        }
        Ok(options)
    }

    fn sampling(&self, default: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(default.temperature),
            top_k: self.top_k.map_or(default.top_k, |top_k| top_k.try_into().unwrap_or(0)),
            top_p: self.top_p.unwrap_or(default.top_p),
            min_p: self.min_p.unwrap_or(default.min_p),
            repeat_penalty: self.repeat_penalty.or(self.repetition_penalty).unwrap_or(default.repeat_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(default.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(default.frequency_penalty),
            // Clients of llama.cpp send -1 for a fresh one.
            seed: self.seed.map_or(default.seed, |seed| (seed != -1).then_some(seed as u64)),
        }
    }

    fn stops(&self) -> Outcome<Vec<String>> {
        let stops = self.stop.as_ref().map_or(&[][..], one_or_many);
        let texts: Option<Vec<_>> = stops.iter().map(Value::as_str).collect();
        let texts = texts.filter(|texts| texts.len() <= MAX_STOPS);
        let wrong = || Failure::in_field("stop", format_args!("give a string, or a list of up to {MAX_STOPS}"));
        Ok(texts.ok_or_else(wrong)?.into_iter().filter(|text| !text.is_empty()).map(Into::into).collect())
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn read_completion(server: &Server, body: &Value, samples: usize, options: &mut ReplyOptions) -> Outcome<Vec<Prompt>> {
    refuse_unless_default(body, &[("echo", false.into()), ("suffix", "".into()), ("best_of", samples.into())])?;
    let Completion { prompt, logprobs } = fields(body)?;
    options.max_tokens.get_or_insert(COMPLETION_TOKENS);
    options.extras.logprobs = logprobs.map(|count| top_logprobs("logprobs", count)).transpose()?;

    let prompts = if prompt[0].is_number() { std::slice::from_ref(&prompt) } else { one_or_many(&prompt) };
    if !(1..=MAX_CHOICES).contains(&(prompts.len() * samples)) {
        return Err(Failure::in_field("prompt", format_args!("ask for 1 to {MAX_CHOICES} replies in all")));
    }
    let read = |prompt: &Value| {
        if let Some(prompt) = prompt.as_str() {
            check_length(server, prompt.len(), &[prompt])?;
            return Ok(Prompt::raw(server.model.text(), prompt, options)?);
        }
        let wrong = |_| Failure::in_field("prompt", "give a string, a list of tokens' ids, or a list of either");
        Ok(Prompt::of_tokens(server.model.text(), Vec::deserialize(prompt).map_err(wrong)?, options)?)
    };
    prompts.iter().map(read).collect()
}
