//! GigaChat 3.1: `<|function_call|>{"name": "f", "arguments": {}}`.

use super::cursor::{Cursor, Parsed};
use super::json_call::{CallObject, arguments_so_far, call_object_grammar, enter_call_object};
use super::{CallRequest, ChatFormat};
use crate::Result;
use crate::text::grammar::{GAP, Grammar};
use crate::text::tools::{Function, ToolCall};

const OPEN: &str = "<|function_call|>";

#[derive(Debug)]
pub(super) struct GigaChat;

impl ChatFormat for GigaChat {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN]
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        cursor.expect(OPEN)
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        cursor.expect(OPEN)?;
        Ok(vec![cursor.json::<CallObject>()?.into_call()?])
    }

    fn unfinished_call(&self, mut cursor: Cursor, _: &[Function]) -> Option<(String, String)> {
        cursor.expect(OPEN).ok()?;
        Some((enter_call_object(&mut cursor).ok()?, arguments_so_far(cursor)?))
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        Ok(format!("{} {GAP} {}", grammar.marked(OPEN), call_object_grammar(grammar, request, false)?))
    }
}
