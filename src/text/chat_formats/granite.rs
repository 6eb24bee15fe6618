//! Granite 3: `<|tool_call|>[{"name": "f", "arguments": {}}]`. Its templates tell of this form, but write no calls.

use super::cursor::{Cursor, Parsed};
use super::json_call::{call_list_grammar, parse_call_list};
use super::{CallRequest, CallSpelling, ChatFormat, ReasoningSyntax, THINK_TAGS};
use crate::Result;
use crate::text::grammar::{GAP, Grammar};
use crate::text::tools::{Function, ToolCall};

const OPEN: &str = "<|tool_call|>";
/// What Granite 3.1 writes in place of [`OPEN`], whatever its prompt says.
const OPEN_AS_TEXT: &str = "<tool_call>";

#[derive(Debug)]
pub(super) struct Granite;

impl ChatFormat for Granite {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN, OPEN_AS_TEXT]
    }

    fn reasoning(&self) -> &'static ReasoningSyntax {
        &ReasoningSyntax { around_answer: &["<response>", "</response>"], ..THINK_TAGS }
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        if cursor.accept(OPEN)? {
            return Ok(());
        }
        cursor.expect(OPEN_AS_TEXT)?;
        cursor.skip_space().expect("[")
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        if !cursor.accept(OPEN)? {
            cursor.expect(OPEN_AS_TEXT)?;
        }
        parse_call_list(cursor)
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let [open, open_as_text] = [OPEN, OPEN_AS_TEXT].map(|text| grammar.marked(text));
        Ok(format!("({open} | {open_as_text}) {GAP} {}", call_list_grammar(grammar, request)?))
    }

    fn spelling(&self) -> Option<&'static CallSpelling> {
        Some(&CallSpelling {
            begin_description: |cursor| cursor.expect(OPEN),
            around_calls: ["<|tool_call|>[", ", ", "]"],
            around_result: None,
        })
    }
}
