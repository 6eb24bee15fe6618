//! Mistral from Small 3.2 on: `[TOOL_CALLS]f[ARGS]{}`, with or without `[CALL_ID]id` after the name. Reasoning is in
//! `[THINK]`.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::json;

use super::cursor::{Cursor, Parsed};
use super::json_call::{arguments_so_far, parse_arguments};
use super::{CallRequest, ChatFormat, ReasoningSyntax, THINK_TAGS};
use crate::Result;
use crate::text::grammar::{GAP, Grammar, JsonRules, literal, one_of};
use crate::text::tools::{Function, ID_LENGTH, ToolCall};

pub(super) const OPEN: &str = "[TOOL_CALLS]";
const ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";
const THINK: &str = "[THINK]";
const END_THINK: &str = "[/THINK]";

pub(super) static REASONING: ReasoningSyntax = ReasoningSyntax {
    open: THINK,
    close: END_THINK,
    attach: |message, reasoning| {
        let text = json!({"type": "text", "text": message["content"]});
        message["content"] = json!([{"type": "thinking", "thinking": reasoning}, text]);
    },
    // The models that reason are told to by a system prompt, which their templates need not hold.
    is_told_by_vocabulary: true,
    ..THINK_TAGS
};

#[derive(Debug)]
pub(super) struct Mistral;

impl ChatFormat for Mistral {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN, ID, ARGUMENTS, THINK, END_THINK]
    }

    fn reasoning(&self) -> &'static ReasoningSyntax {
        &REASONING
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        cursor.expect(OPEN)
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        let name = enter_arguments(cursor)?;
        Ok(vec![parse_arguments(cursor, name)?])
    }

    fn unfinished_call(&self, mut cursor: Cursor, _: &[Function]) -> Option<(String, String)> {
        Some((enter_arguments(&mut cursor).ok()?, arguments_so_far(cursor)?))
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let id = format!("({} {GAP} /[A-Za-z0-9_-]{{1,40}}/)?", grammar.marked(ID));
        let before_arguments = grammar.rule(&format!("{id} {} {GAP}", grammar.marked(ARGUMENTS)));
        let mut calls = Vec::new();
        for function in &request.functions {
            let arguments = JsonRules::arguments(grammar, &function.schema)?;
            calls.push(format!("{} {before_arguments} {arguments}", literal(&function.name)));
        }
        Ok(format!("{} {GAP} {}", grammar.marked(OPEN), one_of(&calls)))
    }

    fn call_id(&self, id: &str) -> String {
        short_id(id)
    }
}

/// Mistral's templates accept only ids of nine letters and digits. A conversation may hold another server's.
pub(super) fn short_id(id: &str) -> String {
    if id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.into();
    }
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    format!("{:016x}", hasher.finish())[..ID_LENGTH].into()
}

/// Reads a call up to its arguments, and returns its name.
fn enter_arguments(cursor: &mut Cursor) -> Parsed<String> {
    cursor.expect(OPEN)?;
    let name = cursor.skip_space().name()?;
    // Models repeat their own ids, so the call gets a fresh one.
    if cursor.accept(ID)? {
        cursor.skip_space().name()?;
    }
    cursor.expect(ARGUMENTS)?;
    Ok(name)
}
