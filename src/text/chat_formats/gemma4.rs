//! Gemma 4: `<|tool_call>call:f{key:<|"|>value<|"|>}<tool_call|>`. The arguments are JSON but for their keys, which are
//! bare, and their strings, in which nothing is escaped. Reasoning is in the channel `thought`.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::cursor::{Cursor, Miss, Parsed};
use super::{CallRequest, ChatFormat, ReasoningSyntax, THINK_TAGS};
use crate::Result;
use crate::text::grammar::{GAP, Grammar, JsonRules, Notation, literal, one_of};
use crate::text::tools::{Function, ToolCall};

const OPEN: &str = "<|tool_call>";
const CLOSE: &str = "<tool_call|>";
const CALL: &str = "call:";
const QUOTE: &str = r#"<|"|>"#;
const CLOSE_CHANNEL: &str = "<channel|>";

static REASONING: ReasoningSyntax = ReasoningSyntax {
    open: "<|channel>thought",
    close: CLOSE_CHANNEL,
    may_reopen: true,
    // The model sometimes closes a channel that is not open.
    framing: &[CLOSE_CHANNEL],
    ..THINK_TAGS
};

#[derive(Debug)]
pub(super) struct Gemma4;

impl ChatFormat for Gemma4 {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN, CLOSE, QUOTE, "<|channel>", CLOSE_CHANNEL]
    }

    fn delimiters(&self) -> &'static [&'static str] {
        &[QUOTE]
    }

    fn reasoning(&self) -> &'static ReasoningSyntax {
        &REASONING
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        cursor.expect(OPEN)
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        let (name, mut arguments) = (enter_arguments(cursor)?, String::new());
        read_object(cursor, &mut arguments)?;
        serde_json::from_str::<IgnoredAny>(&arguments).map_err(|_| Miss::Mismatch)?;
        cursor.accept_closing(CLOSE)?;
        Ok(vec![ToolCall::with_fresh_id(name, arguments)])
    }

    fn unfinished_call(&self, mut cursor: Cursor, _: &[Function]) -> Option<(String, String)> {
        let (name, mut arguments) = (enter_arguments(&mut cursor).ok()?, String::new());
        (read_object(&mut cursor, &mut arguments) != Err(Miss::Mismatch)).then_some((name, arguments))
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let mut calls = Vec::new();
        for function in &request.functions {
            let arguments = JsonRules::arguments_in(Notation::Delimited(QUOTE), grammar, &function.schema)?;
            calls.push(format!("{} {arguments}", literal(&function.name)));
        }
        let (open, close) = (grammar.marked(OPEN), grammar.marked(CLOSE));
        Ok(format!("{open} {} {} ({GAP} {close})?", literal(CALL), one_of(&calls)))
    }

    /// The template writes the text of a message with calls after their results. It then ends the turn, and opens no other.
    fn missing_header(&self, prompt: &str) -> Option<&'static str> {
        prompt.ends_with("<turn|>\n").then_some("<|turn>model\n")
    }
}

/// Reads a call up to its arguments, and returns its name.
fn enter_arguments(cursor: &mut Cursor) -> Parsed<String> {
    cursor.expect(OPEN)?;
    cursor.expect(CALL)?;
    cursor.name()
}

/// Reads an object, and appends it to `json`. If the text runs out, what was appended is settled. It does not check that
/// the commas and the brackets are in their places.
fn read_object(cursor: &mut Cursor, json: &mut String) -> Parsed<()> {
    cursor.expect("{")?;
    json.push('{');
    let mut open_brackets = vec![b'{'];
    while let Some(&innermost) = open_brackets.last() {
        let next = cursor.skip_space().peek()?;
        if innermost == b'{' && json.ends_with(['{', ',']) && next != b'}' {
            read_key(cursor, json)?;
        } else if b"{}[],".contains(&next) {
            match next {
                b'{' | b'[' => open_brackets.push(next),
                b'}' | b']' => _ = open_brackets.pop(),
                _ => {}
            }
            json.push(next.into());
            cursor.offset += 1;
        } else if cursor.accept(QUOTE)? {
            read_string(cursor, json)?;
        } else {
            read_scalar(cursor, json)?;
        }
    }
    Ok(())
}

/// Reads a key and its colon.
fn read_key(cursor: &mut Cursor, json: &mut String) -> Parsed<()> {
    if cursor.accept(QUOTE)? {
        read_string(cursor, json)?;
        cursor.skip_space().expect(":")?;
    } else {
        let (key, ()) = cursor.until(|cursor| cursor.expect(":"))?;
        *json += &Value::from(key.trim_ascii_end()).to_string();
    }
    json.push(':');
    Ok(())
}

/// Reads a string from just after its opening marker.
fn read_string(cursor: &mut Cursor, json: &mut String) -> Parsed<()> {
    let start = cursor.offset;
    let end = cursor.search(|cursor| cursor.expect(QUOTE));
    *json += &Value::from(cursor.text(start..end.start)).to_string();
    if end.found.is_err() {
        json.pop();
    }
    end.found
}

/// Reads a number or a constant, which is kept to the letter. The template writes `null` as Python prints it.
fn read_scalar(cursor: &mut Cursor, json: &mut String) -> Parsed<()> {
    let start = cursor.offset;
    while matches!(cursor.peek()?, b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b'+' | b'-' | b'.') {
        cursor.offset += 1;
    }
    match &*cursor.text(start..cursor.offset) {
        "" => return Err(Miss::Mismatch),
        "None" => *json += "null",
        scalar => *json += scalar,
    }
    Ok(())
}
