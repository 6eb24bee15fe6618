//! GLM 4.5 and later: `<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

use super::cursor::{Cursor, Parsed};
use super::tagged_values::Tags;
use super::{CallRequest, ChatFormat, ReasoningSyntax, THINK_TAGS};
use crate::Result;
use crate::text::grammar::{Grammar, literal, one_of};
use crate::text::tools::{Function, ToolCall};

const OPEN: &str = "<tool_call>";
const OPEN_VALUE: &str = "<arg_value>";
const TAGS: Tags = Tags {
    open_name: "<arg_key>",
    close_name: "</arg_key>",
    open_value: Some(OPEN_VALUE),
    close_value: "</arg_value>",
    close_call: "</tool_call>",
};

#[derive(Debug)]
pub(super) struct Glm;

impl ChatFormat for Glm {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN, TAGS.open_name, TAGS.close_name, OPEN_VALUE, TAGS.close_value, TAGS.close_call]
    }

    fn delimiters(&self) -> &'static [&'static str] {
        &[TAGS.close_value]
    }

    /// GLM 4.5 and 4.6 start a line before they reason.
    fn reasoning(&self) -> &'static ReasoningSyntax {
        &ReasoningSyntax { lead: "\n", ..THINK_TAGS }
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        cursor.expect(OPEN)?;
        if cursor.accept("\n")? { Ok(()) } else { cursor.begin_name() }
    }

    fn parse_calls(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<Vec<ToolCall>> {
        let function = open_call(cursor, functions)?;
        Ok(vec![TAGS.parse(cursor, function)?])
    }

    fn unfinished_call(&self, mut cursor: Cursor, functions: &[Function]) -> Option<(String, String)> {
        let function = open_call(&mut cursor, functions).ok()?;
        TAGS.parse_unfinished(cursor, function)
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let mut calls = Vec::new();
        for function in &request.functions {
            calls.push(format!("{} {}", literal(&function.name), TAGS.grammar(grammar, function)?));
        }
        Ok(format!(r#"{} "\n"? {}"#, grammar.marked(OPEN), one_of(&calls)))
    }
}

/// Reads a call up to the end of its name.
fn open_call<'a>(cursor: &mut Cursor, functions: &'a [Function]) -> Parsed<&'a Function> {
    cursor.expect(OPEN)?;
    cursor.skip_space().function(functions)
}
