//! The fields that all kinds of request share, and the request for a plain completion.

use serde_json::{Map, Value, json};

use super::sampler_chain::{SamplerChain, turn_penalties_off};
use super::unsupported::{refuse_unsupported, refuse_unsupported_for_prompt};
use super::{chat_request, messages_request, responses_request};
use crate::engine::Prompt;
use crate::server::failure::{Failure, Outcome};
use crate::server::fields::{Field, as_token};
use crate::server::model_slot::LoadedModel;
use crate::text::after_reasoning;
use crate::{Message, Model, ReplyOptions, Role, Sampling};

/// Replies to one request, which holds the model for all of them.
const MAX_CHOICES: usize = 64;
const MAX_STOPS: usize = 64;
pub(super) const MAX_TOP_LOGPROBS: usize = 20;
/// OpenAI's default for plain text, which has no turn to end.
const COMPLETION_TOKENS: usize = 16;
/// The bias that llama.cpp's `false` stands for. The sampler takes only finite logits.
const BAN: f32 = -1e9;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::server) enum Endpoint {
    Chat,
    Completion,
    /// OpenAI's Responses API.
    Responses,
    /// Anthropic's Messages API.
    Messages,
}

/// A request that has been checked, and can only fail by the model's fault.
pub(in crate::server) struct Job {
    pub endpoint: Endpoint,
    /// At least one.
    pub prompts: Vec<Prompt>,
    /// Replies to each prompt.
    pub samples: usize,
    pub options: ReplyOptions,
    pub streams: bool,
    pub streams_usage: bool,
    pub reuses_prefix: bool,
    /// Requests share the KV cache only if they have the same salt.
    pub cache_salt: Option<String>,
    /// The fields that the response repeats.
    pub echoed: Map<String, Value>,
}

impl Job {
    pub(in crate::server) fn parse(loaded: &LoadedModel, endpoint: Endpoint, body: &Field) -> Outcome<Self> {
        let model = &loaded.model;
        let most_samples = if matches!(endpoint, Endpoint::Chat | Endpoint::Completion) { MAX_CHOICES } else { 1 };
        let mut job = Self {
            endpoint,
            prompts: Vec::new(),
            samples: body.get_any(&["n", "n_cmpl"]).count(1, most_samples)?.unwrap_or(1),
            options: options(body, endpoint, &loaded.defaults)?,
            streams: body.get("stream").boolean()?.unwrap_or(false),
            streams_usage: body.get("stream_options").object()?.get("include_usage").boolean()?.unwrap_or(false),
            reuses_prefix: body.get("cache_prompt").boolean()?.unwrap_or(true),
            cache_salt: body.get("cache_salt").string()?.map(Into::into),
            echoed: if endpoint == Endpoint::Responses { responses_request::echoed(body) } else { Map::new() },
        };
        refuse_unsupported(body, &job, model.text())?;
        let messages = match endpoint {
            Endpoint::Chat => Some(chat_request::parse(body, &mut job.options)?),
            Endpoint::Responses => Some(responses_request::parse(body, &mut job.options)?),
            Endpoint::Messages => Some(messages_request::parse(body, &mut job.options)?),
            Endpoint::Completion => None,
        };
        job.prompts = match messages {
            Some(messages) => vec![chat_prompt(model, &messages, &job.options, model.plan().context)?],
            None => parse_completion(model, body, job.samples, &mut job.options)?,
        };
        for prompt in &job.prompts {
            // A reply checks its options as it is made, and computes nothing until it is iterated.
            drop(model.session()?.reply(prompt.clone(), &job.options)?);
            refuse_unsupported_for_prompt(body, endpoint, &prompt.tokens, model.text())?;
        }
        Ok(job)
    }

    pub(in crate::server) fn choices(&self) -> usize {
        self.prompts.len() * self.samples
    }
}

/// See [`check_length`] for the `limit`.
pub(super) fn chat_prompt(
    model: &Model,
    messages: &[Message],
    options: &ReplyOptions,
    limit: usize,
) -> Outcome<Prompt> {
    // A template may leave out the reasoning of earlier replies.
    let kept = messages.iter().map(|message| match message.role {
        Role::Assistant => after_reasoning(&message.content),
        _ => &message.content,
    });
    check_length(model, messages.iter().map(|message| message.content.len()).sum(), &kept.collect::<Vec<_>>(), limit)?;
    Ok(Prompt::chat(model.text(), messages, options)?)
}

/// Refuses a huge text that has over `limit` tokens, without the seconds and the memory that counting its tokens would take.
pub(super) fn check_length(model: &Model, bytes: usize, kept: &[&str], limit: usize) -> Outcome<()> {
    match model.text().tokenizer.least_tokens_past(bytes, kept, limit) {
        Some(least) => Err(Failure::too_long(format_args!("at least {least}"), limit)),
        None => Ok(()),
    }
}

fn options(body: &Field, endpoint: Endpoint, defaults: &ReplyOptions) -> Outcome<ReplyOptions> {
    let mut options = defaults.clone();
    let limit = body.get_any(&["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"]);
    options.max_tokens = match limit.integer()? {
        None if endpoint == Endpoint::Completion => defaults.max_tokens.or(Some(COMPLETION_TOKENS)),
        None | Some(-1) => defaults.max_tokens,
        Some(tokens @ 0..) => Some(tokens.try_into().unwrap_or(usize::MAX)),
        Some(_) => return Err(limit.wrong("give a number of tokens, or -1 for no limit")),
    };
    options.ignore_eos = body.get("ignore_eos").boolean()?.unwrap_or(defaults.ignore_eos);
    options.sampling = Some(sampling(body, defaults.sampling.clone().unwrap_or_default())?);
    options.stop.extend(stops(&body.get_any(&["stop", "stop_sequences"]))?);
    options.json_schema = schema(body)?.map(|schema| schema.to_string());
    options.extras.logit_bias = logit_bias(&body.get("logit_bias"))?;
    Ok(options)
}

fn sampling(body: &Field, mut sampling: Sampling) -> Outcome<Sampling> {
    for (field, setting) in [
        (body.get("temperature"), &mut sampling.temperature),
        (body.get("top_p"), &mut sampling.top_p),
        (body.get("min_p"), &mut sampling.min_p),
        (body.get_any(&["repeat_penalty", "repetition_penalty"]), &mut sampling.repeat_penalty),
        (body.get("presence_penalty"), &mut sampling.presence_penalty),
        (body.get("frequency_penalty"), &mut sampling.frequency_penalty),
    ] {
        if let Some(number) = field.number()? {
            *setting = number;
        }
    }
    if body.get("repeat_last_n").integer()? == Some(0) {
        turn_penalties_off(&mut sampling);
    }
    if let Some(top_k) = body.get("top_k").integer()? {
        // Clients of vLLM send -1 to keep all.
        sampling.top_k = top_k.try_into().unwrap_or(0);
    }
    if let Some(seed) = body.get("seed").integer()? {
        // Clients of llama.cpp send -1 for a fresh one.
        sampling.seed = (seed != -1).then_some(seed as u64);
    }
    SamplerChain::read(body)?.apply(&mut sampling)?;
    Ok(sampling)
}

fn stops(field: &Field) -> Outcome<Vec<String>> {
    let wrong = || field.wrong(format_args!("give a string, or a list of up to {MAX_STOPS}"));
    let given = one_or_many(field.value);
    if given.len() > MAX_STOPS {
        return Err(wrong());
    }
    let mut stops = Vec::new();
    for stop in given {
        match stop {
            Value::Null => {}
            Value::String(text) if text.is_empty() => {}
            Value::String(text) => stops.push(text.clone()),
            _ => return Err(wrong()),
        }
    }
    Ok(stops)
}

/// Reads OpenAI's object from ids to biases, or llama.cpp's list of pairs.
fn logit_bias(field: &Field) -> Outcome<Vec<(u32, f32)>> {
    let wrong = || field.wrong("give tokens' ids, each with a bias from -100 to 100");
    let entry = |token: Option<u32>, bias: &Value| match (token, bias.as_f64()) {
        (Some(token), Some(bias)) if bias.abs() <= 100.0 => Ok((token, bias as f32)),
        (Some(token), None) if *bias == false => Ok((token, BAN)),
        _ => Err(wrong()),
    };
    match field.value {
        Value::Null => Ok(Vec::new()),
        Value::Object(biases) => biases.iter().map(|(token, bias)| entry(token.parse().ok(), bias)).collect(),
        Value::Array(pairs) => pairs.iter().map(|pair| entry(as_token(&pair[0]), &pair[1])).collect(),
        _ => Err(wrong()),
    }
}

/// The schema that the answer is held to, from whichever server's field for it the request has.
fn schema(body: &Field) -> Outcome<Option<Value>> {
    let mut found = response_format(&body.get("response_format").object()?)?;
    let structured = body.get("structured_outputs");
    for field in [body.get("json_schema"), body.get("guided_json"), structured.get("json")] {
        let Some(schema) = schema_in(&field)? else { continue };
        // Any object is what `json_object` asks for, and a schema says more.
        if found.as_ref().is_some_and(|earlier| *earlier != schema && *earlier != any_object()) {
            return Err(field.wrong("the request has another schema too: give only one"));
        }
        found = Some(schema);
    }
    if structured.get("json_object").boolean()? == Some(true) {
        found.get_or_insert_with(any_object);
    }
    Ok(found)
}

pub(super) fn response_format(format: &Field) -> Outcome<Option<Value>> {
    if format.value.as_object().is_none_or(|members| members.is_empty()) {
        return Ok(None);
    }
    let kind = format.get("type");
    let named = format.get("json_schema").object()?;
    // OpenAI's place for the schema, then llama.cpp's, and then the wrapper that some clients leave out.
    let schema = if named.get("schema").is_given() {
        schema_in(&named.get("schema"))?
    } else if format.get("schema").is_given() {
        schema_in(&format.get("schema"))?
    } else if named.get_any(&["type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum"]).is_given() {
        schema_in(&named)?
    } else {
        None
    };
    match kind.required_string()? {
        "text" => Ok(None),
        "json_schema" if schema.is_none() && !named.is_given() => Err(named.missing()),
        "json_schema" | "json_object" => Ok(Some(schema.unwrap_or_else(any_object))),
        _ => Err(kind.wrong(r#"give "text", "json_object" or "json_schema""#)),
    }
}

/// Clients of vLLM may send a schema as JSON text.
fn schema_in(field: &Field) -> Outcome<Option<Value>> {
    match field.value {
        Value::Null => Ok(None),
        Value::String(text) if text.is_empty() => Ok(None),
        Value::String(text) => match serde_json::from_str(text) {
            Ok(schema) => Ok(Some(schema)),
            Err(error) => Err(field.wrong(format_args!("this text is not JSON: {error}"))),
        },
        Value::Object(_) | Value::Bool(_) => Ok(Some(field.value.clone())),
        _ => Err(field.wrong("give a JSON Schema")),
    }
}

fn any_object() -> Value {
    json!({"type": "object"})
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn parse_completion(model: &Model, body: &Field, samples: usize, options: &mut ReplyOptions) -> Outcome<Vec<Prompt>> {
    let logprobs = body.get("logprobs");
    options.logprobs = match logprobs.value {
        // As in a chat.
        Value::Bool(true) => Some(body.get("top_logprobs").count(0, MAX_TOP_LOGPROBS)?.unwrap_or(0)),
        Value::Bool(false) => None,
        _ => logprobs.count(0, MAX_TOP_LOGPROBS)?,
    };

    let field = body.get("prompt");
    if !field.is_given() {
        return Err(field.missing());
    }
    let given = if field.value[0].is_number() { std::slice::from_ref(field.value) } else { one_or_many(field.value) };
    if !(1..=MAX_CHOICES).contains(&(given.len() * samples)) {
        return Err(field.wrong(format_args!("ask for 1 to {MAX_CHOICES} replies in all")));
    }
    let suffix = body.get("suffix").string()?.filter(|suffix| !suffix.is_empty());
    let mut prompts = Vec::new();
    for prompt in given {
        if let Some(suffix) = suffix {
            let prefix = prompt.as_str().ok_or_else(|| field.wrong("with a suffix, give text and no ids"))?;
            check_length(model, prefix.len() + suffix.len(), &[prefix, suffix], model.plan().context)?;
            let tokens = model.text().tokenizer.encode_infill(prefix, suffix);
            let tokens = tokens.map_err(|error| body.get("suffix").wrong(error))?;
            prompts.push(Prompt::of_tokens(model.text(), tokens, options)?);
        } else if let Some(text) = prompt.as_str() {
            check_length(model, text.len(), &[text], model.plan().context)?;
            prompts.push(Prompt::raw(model.text(), text, options)?);
        } else if let Some(tokens) = prompt.as_array().and_then(|ids| ids.iter().map(as_token).collect()) {
            prompts.push(Prompt::of_tokens(model.text(), tokens, options)?);
        } else {
            return Err(field.wrong("give a string, a list of tokens' ids, or a list of either"));
        }
    }
    Ok(prompts)
}
