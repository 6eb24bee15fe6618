//! Hermes, Qwen2.5, Qwen3 and Granite 4: `<tool_call>{"name": "f", "arguments": {}}</tool_call>`.

use super::cursor::{Cursor, Parsed};
use super::json_call::{CallObject, arguments_so_far, call_object_grammar, enter_call_object};
use super::{CallRequest, CallSpelling, ChatFormat};
use crate::Result;
use crate::text::grammar::{GAP, Grammar};
use crate::text::tools::{Function, ToolCall};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

#[derive(Debug)]
pub(super) struct Hermes;

impl ChatFormat for Hermes {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN, CLOSE]
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        cursor.expect(OPEN)?;
        if cursor.accept("\n")? { Ok(()) } else { cursor.skip_space().expect("{") }
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        cursor.expect(OPEN)?;
        let call = cursor.json::<CallObject>()?.into_call()?;
        cursor.accept_closing(CLOSE)?;
        Ok(vec![call])
    }

    fn unfinished_call(&self, mut cursor: Cursor, _: &[Function]) -> Option<(String, String)> {
        cursor.expect(OPEN).ok()?;
        Some((enter_call_object(&mut cursor).ok()?, arguments_so_far(cursor)?))
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let call = call_object_grammar(grammar, request, false)?;
        Ok(format!("{} {GAP} {call} ({GAP} {})?", grammar.marked(OPEN), grammar.marked(CLOSE)))
    }

    fn instruction(&self) -> Option<&'static str> {
        Some(
            "Write each call as a JSON object between <tool_call> and </tool_call>:\n\
             <tool_call>\n{\"name\": <name>, \"arguments\": <object>}\n</tool_call>",
        )
    }

    fn spelling(&self) -> Option<&'static CallSpelling> {
        Some(&CallSpelling {
            begin_description: begin_example,
            around_calls: ["<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"],
            around_result: Some(["<tool_response>\n", "\n</tool_response>"]),
        })
    }
}

/// Reads a call as far as the key of its name. An example in a prompt has placeholders from there on.
fn begin_example(cursor: &mut Cursor) -> Parsed<()> {
    cursor.expect(OPEN)?;
    cursor.skip_space().expect("{")?;
    cursor.skip_space().expect(r#""name""#)
}
