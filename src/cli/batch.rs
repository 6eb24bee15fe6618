//! `emberline run --batch`: many prompts with one load, answered side by side and printed in order.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Instant;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::bars::Bars;
use super::input::TextFile;
use super::loading::LoadFlags;
use super::replying::{Opened, Transcript, make_prompt};
use super::{Failure, Outcome, output};
use crate::server::read_messages;
use crate::{Cancel, Message, Model, ReplyOptions, Role};

const FORMS: &str = r#"write "TEXT", {"prompt": "TEXT"} or {"messages": [{"role": "user", "content": "TEXT"}]}"#;

pub(super) struct Settings {
    /// It goes before each conversation that has no system message of its own.
    pub system: Vec<Message>,
    pub raw: bool,
    pub parallel: usize,
}

/// A line of the file that is not blank.
pub(super) struct Line {
    /// Counted from 1.
    number: usize,
    /// As it is written, since a long number would not survive being parsed.
    id: Option<Box<RawValue>>,
    messages: Result<Vec<Message>, String>,
}

impl Line {
    fn conversation(&self, settings: &Settings) -> Outcome<Vec<Message>> {
        let own = self.messages.as_ref().map_err(|reason| Failure::Other(reason.clone()))?;
        let has_system = own.iter().any(|message| message.role == Role::System);
        Ok([if has_system { &[] } else { &settings.system[..] }, own].concat())
    }
}

#[derive(Serialize)]
struct ResultLine<'a> {
    line: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a RawValue>,
    #[serde(flatten)]
    fields: Value,
}

pub(super) fn read(file: &TextFile) -> Outcome<Vec<Line>> {
    let text = file.read()?;
    let filled = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let lines: Vec<_> = filled.map(|(number, line)| parse(number, line)).collect();
    if lines.is_empty() {
        return Err(Failure::in_file(file.name(), format_args!("there are no prompts: on each line, {FORMS}")));
    } else if lines.len() > 1 && serde_json::from_str::<&RawValue>(&text).is_ok() {
        let reason = "this is one JSON value over several lines: put each prompt on a line of its own, as `jq -c` does";
        return Err(Failure::in_file(file.name(), reason));
    }
    Ok(lines)
}

fn parse(number: usize, line: &str) -> Line {
    let members = serde_json::from_str::<BTreeMap<String, Box<RawValue>>>(line);
    let id = members.ok().and_then(|mut members| members.remove("id"));
    Line { number, id, messages: messages_of(line).map_err(|reason| format!("{reason}; {FORMS}")) }
}

fn messages_of(line: &str) -> Result<Vec<Message>, String> {
    let mut fields = match serde_json::from_str(line).map_err(|error| format!("this is not JSON ({error})"))? {
        Value::Object(fields) => fields,
        messages @ Value::Array(_) => Map::from_iter([("messages".into(), messages)]),
        prompt => Map::from_iter([("prompt".into(), prompt)]),
    };
    fields.retain(|key, value| key != "id" && !value.is_null());
    if let Some(unknown) = fields.keys().find(|&key| key != "prompt" && key != "messages") {
        return Err(format!("the field {unknown:?} is unknown"));
    }
    match (fields.get("prompt"), fields.get("messages")) {
        (Some(Value::String(prompt)), None) => Ok(vec![Message::user(prompt)]),
        (None, Some(messages)) if *messages != json!([]) => read_messages(&fields.into()),
        _ => Err("a line needs either a prompt in quotes or some messages".into()),
    }
}

pub(super) fn answer(lines: &[Line], opened: Opened, settings: &Settings, load: &LoadFlags, bars: &Bars) -> Outcome {
    // A fault in the flags is reported once, and before the load.
    opened.prompt(&[&settings.system[..], &[Message::user("?")]].concat(), settings.raw)?;
    // A prompt may hold a grammar, so only the lengths are kept until each line's turn.
    let length = |line: &Line| Some(opened.prompt(&line.conversation(settings).ok()?, settings.raw).ok()?.tokens.len());
    let longest = lines.iter().filter_map(length).max().unwrap_or(0);
    let cancel = Cancel::new();
    let options = opened.options.clone().with_cancel(cancel.clone());
    let model = opened.load(load, longest, bars, Arc::new(|_| {}))?;

    let (start, waiting, (sender, results)) = (Instant::now(), Mutex::new(lines.iter().enumerate()), mpsc::channel());
    let next_line = || waiting.lock().unwrap_or_else(PoisonError::into_inner).next().filter(|_| !cancel.is_cancelled());
    let totals = thread::scope(|scope| {
        for sender in vec![sender; settings.parallel.min(lines.len())] {
            let (model, options, next_line) = (&model, &options, &next_line);
            scope.spawn(move || {
                while let Some((index, line)) = next_line() {
                    let _ = sender.send((index, reply(model, line, settings, options)));
                }
            });
        }
        print_in_order(lines, results, &model, bars).inspect_err(|_| cancel.cancel())
    })?;

    let (seconds, Totals { failed, tokens }) = (start.elapsed().as_secs_f64(), totals);
    let speed = tokens as f64 / seconds;
    output::say(format_args!(
        "{} replies of {tokens} tokens in {seconds:.1} s: {speed:.1} tokens/s",
        lines.len() - failed
    ));
    if failed > 0 {
        return Err(Failure::Other(format!("{failed} of {} lines failed: see their \"error\"", lines.len())));
    }
    Ok(())
}

fn reply(model: &Model, line: &Line, settings: &Settings, options: &ReplyOptions) -> Outcome<Value> {
    let prompt = make_prompt(model.text(), &line.conversation(settings)?, settings.raw, options, model.plan().context)?;
    let mut session = model.session()?;
    let (transcript, ending) = Transcript::of(session.reply(prompt, options)?, &Bars::default(), true)?;
    Ok(transcript.to_json(ending?, &session))
}

#[derive(Default)]
struct Totals {
    failed: usize,
    tokens: usize,
}

fn print_in_order(
    lines: &[Line],
    results: mpsc::Receiver<(usize, Outcome<Value>)>,
    model: &Model,
    bars: &Bars,
) -> Outcome<Totals> {
    let (mut early, mut printed, mut totals) = (BTreeMap::new(), 0, Totals::default());
    bars.steps("answering", "prompts", 0, lines.len());
    for (index, result) in results {
        early.insert(index, result);
        while let Some(result) = early.remove(&printed) {
            let Line { number, id, .. } = &lines[printed];
            let fields = match result {
                Ok(reply) => {
                    totals.tokens += reply["tokens"].as_array().map_or(0, Vec::len);
                    reply
                }
                Err(Failure::Usage(reason) | Failure::Other(reason)) => {
                    // Every later line would fail with a lost GPU.
                    model.check_device()?;
                    totals.failed += 1;
                    json!({"error": reason})
                }
                Err(failure) => return Err(failure),
            };
            bars.aside(|| output::print_json(&ResultLine { line: *number, id: id.as_deref(), fields }))?;
            printed += 1;
        }
        bars.steps("answering", "prompts", printed + early.len(), lines.len());
    }
    Ok(totals)
}
