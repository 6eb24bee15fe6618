//! Solar Open. A reply is a row of messages: `<|think|>` starts reasoning, `<|content|>` the answer, and `<|tool_calls|>`
//! a row of `<|tool_call:begin|>id<|tool_call:name|>f<|tool_call:args|>{}<|tool_call:end|>`.

use super::cursor::{Cursor, Parsed};
use super::json_call::{arguments_so_far, parse_arguments};
use super::reasoning::limit_effort_to_high;
use super::{CallRequest, ChatFormat, ReasoningSyntax, THINK_TAGS};
use crate::Result;
use crate::text::grammar::{GAP, Grammar, JsonRules, literal, one_of};
use crate::text::tools::{Function, ToolCall};

const OPEN_CALLS: &str = "<|tool_calls|>";
const OPEN: &str = "<|tool_call:begin|>";
const NAME: &str = "<|tool_call:name|>";
const ARGUMENTS: &str = "<|tool_call:args|>";
const CLOSE: &str = "<|tool_call:end|>";
const THINK: &str = "<|think|>";
const CONTENT: &str = "<|content|>";
const END_OF_MESSAGE: &str = "<|end|>";

static REASONING: ReasoningSyntax = ReasoningSyntax {
    open: THINK,
    close: END_OF_MESSAGE,
    may_reopen: true,
    framing: &["<|begin|>assistant", END_OF_MESSAGE],
    answer_headers: &[CONTENT],
    attach: |message, reasoning| message["reasoning"] = reasoning.into(),
    translate: limit_effort_to_high,
    ..THINK_TAGS
};

#[derive(Debug)]
pub(super) struct Solar;

impl ChatFormat for Solar {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN_CALLS, OPEN, NAME, ARGUMENTS, CLOSE, THINK, CONTENT, END_OF_MESSAGE, "<|begin|>"]
    }

    fn reasoning(&self) -> &'static ReasoningSyntax {
        &REASONING
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        if cursor.accept(OPEN_CALLS)? { Ok(()) } else { cursor.expect(OPEN) }
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        let name = enter_arguments(cursor)?;
        let call = parse_arguments(cursor, name)?;
        cursor.accept_closing(CLOSE)?;
        Ok(vec![call])
    }

    fn unfinished_call(&self, mut cursor: Cursor, _: &[Function]) -> Option<(String, String)> {
        Some((enter_arguments(&mut cursor).ok()?, arguments_so_far(cursor)?))
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let [open_calls, open, before_name, before_arguments, close] =
            [OPEN_CALLS, OPEN, NAME, ARGUMENTS, CLOSE].map(|text| grammar.marked(text));
        let mut calls = Vec::new();
        for function in &request.functions {
            let arguments = JsonRules::arguments(grammar, &function.schema)?;
            calls.push(format!("{} {before_arguments} {GAP} {arguments}", literal(&function.name)));
        }
        Ok(format!("{open_calls}? {open} /[A-Za-z0-9_-]{{1,40}}/ {before_name} {} {GAP} {close}", one_of(&calls)))
    }
}

/// Reads a call up to its arguments, and returns its name. The call gets a fresh id, since models repeat their own.
fn enter_arguments(cursor: &mut Cursor) -> Parsed<String> {
    cursor.accept(OPEN_CALLS)?;
    cursor.expect(OPEN)?;
    cursor.name()?;
    cursor.expect(NAME)?;
    let name = cursor.name()?;
    cursor.expect(ARGUMENTS)?;
    Ok(name)
}
