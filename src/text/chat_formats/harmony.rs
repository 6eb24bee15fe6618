//! OpenAI's Harmony, as gpt-oss writes it. A reply is a row of messages, each on a channel: `analysis` for reasoning,
//! `final` for the answer, and `commentary to=functions.f` for a call.

use serde_json::Value;

use super::cursor::{Cursor, Parsed};
use super::json_call::{arguments_so_far, parse_arguments};
use super::reasoning::limit_effort_to_high;
use super::{CallRequest, ChatFormat, ReasoningSyntax, THINK_TAGS};
use crate::Result;
use crate::text::grammar::{GAP, Grammar, JsonRules, literal, one_of};
use crate::text::tools::{Function, ToolCall};

/// The channels of calls. The model is told to use the first, but often stays on the one where it was reasoning.
const CHANNELS: [&str; 2] = ["<|channel|>commentary", "<|channel|>analysis"];
/// A call's recipient stands before its channel or after it.
const RECIPIENT: &str = "to=functions.";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";

static REASONING: ReasoningSyntax = ReasoningSyntax {
    open: "<|channel|>analysis<|message|>",
    close: "<|end|>",
    may_reopen: true,
    framing: &["<|start|>assistant", "<|end|>"],
    answer_headers: &[
        "<|channel|>final<|message|>",
        "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>final <|constrain|>JSON<|message|>",
    ],
    attach: attach_thinking,
    translate: limit_effort_to_high,
    ..THINK_TAGS
};

/// The template shows any text beside a call as reasoning, and refuses a call that has both. So the two are joined.
fn attach_thinking(message: &mut Value, reasoning: &str) {
    let mut thinking = reasoning.to_owned();
    if message.get("tool_calls").is_some()
        && let Some(text) = message["content"].as_str().filter(|text| !text.is_empty())
    {
        thinking.extend(["\n\n", text]);
        message["content"] = "".into();
    }
    message["thinking"] = thinking.into();
}

#[derive(Debug)]
pub(super) struct Harmony;

impl ChatFormat for Harmony {
    fn markers(&self) -> &'static [&'static str] {
        &["<|start|>", "<|channel|>", CONSTRAIN, MESSAGE, "<|end|>"]
    }

    fn reasoning(&self) -> &'static ReasoningSyntax {
        &REASONING
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        // The model may reach for a tool of its training, such as `browser.search`, so any recipient begins a call.
        if cursor.optional(parse_channel)?.is_some() {
            return cursor.expect(" to=");
        }
        cursor.expect(RECIPIENT)?;
        cursor.name()?;
        parse_channel(cursor)
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        let name = enter_arguments(cursor)?;
        Ok(vec![parse_arguments(cursor, name)?])
    }

    fn unfinished_call(&self, mut cursor: Cursor, _: &[Function]) -> Option<(String, String)> {
        Some((enter_arguments(&mut cursor).ok()?, arguments_so_far(cursor)?))
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let [constrain, message] = [CONSTRAIN, MESSAGE].map(|text| grammar.marked(text));
        let channel = one_of(&CHANNELS.map(|text| grammar.marked(text)));
        let content_type = format!(r#"(" " "json" | " "? {constrain} " "? "json")?"#);
        let mut calls = Vec::new();
        for function in &request.functions {
            let recipient = format!("{} {}", literal(RECIPIENT), literal(&function.name));
            let header = format!(r#"(" "? {recipient} {channel} | {channel} " " {recipient})"#);
            let arguments = JsonRules::arguments(grammar, &function.schema)?;
            calls.push(format!("{header} {content_type} {message} {GAP} {arguments}"));
        }
        Ok(one_of(&calls))
    }
}

fn parse_channel(cursor: &mut Cursor) -> Parsed<()> {
    if cursor.accept(CHANNELS[0])? { Ok(()) } else { cursor.expect(CHANNELS[1]) }
}

/// Reads a call up to its arguments, and returns its name.
fn enter_arguments(cursor: &mut Cursor) -> Parsed<String> {
    let channel_is_first = cursor.optional(parse_channel)?.is_some();
    cursor.skip_space().expect(RECIPIENT)?;
    let name = cursor.name()?;
    if !channel_is_first {
        parse_channel(cursor)?;
    }
    cursor.accept_after_space(CONSTRAIN)?;
    cursor.accept_after_space("json")?;
    cursor.skip_space().expect(MESSAGE)?;
    Ok(name)
}
