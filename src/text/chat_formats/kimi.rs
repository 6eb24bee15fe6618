//! Kimi K2: `<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}<|tool_call_end|>`, in a section that a turn's
//! calls share. The number counts the calls.

use super::cursor::{Cursor, Miss, Parsed};
use super::json_call::{arguments_so_far, parse_arguments};
use super::{CallRequest, ChatFormat};
use crate::Result;
use crate::text::grammar::{GAP, Grammar, JsonRules, literal, one_of};
use crate::text::tools::{Function, ToolCall};

const OPEN_CALLS: &str = "<|tool_calls_section_begin|>";
const CLOSE_CALLS: &str = "<|tool_calls_section_end|>";
const OPEN: &str = "<|tool_call_begin|>";
const CLOSE: &str = "<|tool_call_end|>";
const ARGUMENTS: &str = "<|tool_call_argument_begin|>";
const NAMESPACE: &str = "functions.";

#[derive(Debug)]
pub(super) struct Kimi;

impl ChatFormat for Kimi {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN_CALLS, CLOSE_CALLS, OPEN, CLOSE, ARGUMENTS]
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        if cursor.accept(OPEN_CALLS)? { Ok(()) } else { cursor.expect(OPEN) }
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        let name = enter_arguments(cursor)?;
        let call = parse_arguments(cursor, name)?;
        cursor.accept_closing(CLOSE)?;
        cursor.accept_closing(CLOSE_CALLS)?;
        Ok(vec![call])
    }

    fn unfinished_call(&self, mut cursor: Cursor, _: &[Function]) -> Option<(String, String)> {
        Some((enter_arguments(&mut cursor).ok()?, arguments_so_far(cursor)?))
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let [open_calls, close_calls, open, close, before_arguments] =
            [OPEN_CALLS, CLOSE_CALLS, OPEN, CLOSE, ARGUMENTS].map(|text| grammar.marked(text));
        let mut calls = Vec::new();
        for function in &request.functions {
            let name = literal(&format!("{NAMESPACE}{}:", function.name));
            let arguments = JsonRules::arguments(grammar, &function.schema)?;
            calls.push(format!("{name} /[0-9]{{1,6}}/ {before_arguments} {GAP} {arguments}"));
        }
        Ok(format!("({open_calls} {GAP})? {open} {} {GAP} {close} ({GAP} {close_calls})?", one_of(&calls)))
    }
}

/// Reads a call up to its arguments, and returns its name.
fn enter_arguments(cursor: &mut Cursor) -> Parsed<String> {
    cursor.accept(OPEN_CALLS)?;
    cursor.skip_space().expect(OPEN)?;
    cursor.expect(NAMESPACE)?;
    let numbered = cursor.name()?;
    cursor.expect(ARGUMENTS)?;
    let (name, _) = numbered.rsplit_once(':').ok_or(Miss::Mismatch)?;
    Ok(name.into())
}
