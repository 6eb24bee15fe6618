//! Mistral v0.3 and Nemo: `[TOOL_CALLS][{"name": "f", "arguments": {}}]`.

use super::cursor::{Cursor, Parsed};
use super::json_call::{call_list_grammar, parse_call_list};
use super::mistral::{OPEN, REASONING, short_id};
use super::{CallRequest, ChatFormat, ReasoningSyntax};
use crate::Result;
use crate::text::grammar::{GAP, Grammar};
use crate::text::tools::{Function, ToolCall};

#[derive(Debug)]
pub(super) struct MistralList;

impl ChatFormat for MistralList {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN]
    }

    fn reasoning(&self) -> &'static ReasoningSyntax {
        &REASONING
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        cursor.expect(OPEN)
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        cursor.expect(OPEN)?;
        parse_call_list(cursor)
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        Ok(format!("{} {GAP} {}", grammar.marked(OPEN), call_list_grammar(grammar, request)?))
    }

    fn call_id(&self, id: &str) -> String {
        short_id(id)
    }
}
