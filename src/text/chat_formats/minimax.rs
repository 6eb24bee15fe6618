//! MiniMax M2: `<minimax:tool_call><invoke name="f"><parameter name="key">value</parameter></invoke></minimax:tool_call>`.
//!
//! A turn's calls share the outer tags. Each is read by itself all the same, so that it is given as soon as it ends.

use super::cursor::{Cursor, Parsed};
use super::tagged_values::Tags;
use super::{CallRequest, ChatFormat};
use crate::Result;
use crate::text::grammar::{GAP, Grammar, literal, one_of};
use crate::text::tools::{Function, ToolCall};

const OPEN_CALLS: &str = "<minimax:tool_call>";
const CLOSE_CALLS: &str = "</minimax:tool_call>";
const INVOKE: &str = r#"<invoke name=""#;
const TAGS: Tags = Tags {
    open_name: r#"<parameter name=""#,
    close_name: r#"">"#,
    open_value: None,
    close_value: "</parameter>",
    close_call: "</invoke>",
};

#[derive(Debug)]
pub(super) struct MiniMax;

impl ChatFormat for MiniMax {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN_CALLS, CLOSE_CALLS]
    }

    fn begin_call(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<()> {
        if cursor.accept(OPEN_CALLS)? {
            return if cursor.accept("\n")? { Ok(()) } else { cursor.skip_space().expect(INVOKE) };
        }
        // With no outer tag, an offered name and the tag after it tell a call from prose.
        open_call(cursor, functions)?;
        if cursor.accept_after_space(TAGS.open_name)? { Ok(()) } else { cursor.skip_space().expect(TAGS.close_call) }
    }

    fn begin_expected_call(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<()> {
        if cursor.accept(INVOKE)? { Ok(()) } else { self.begin_call(cursor, functions) }
    }

    fn parse_calls(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<Vec<ToolCall>> {
        let function = open_call(cursor, functions)?;
        let call = TAGS.parse(cursor, function)?;
        cursor.accept_closing(CLOSE_CALLS)?;
        Ok(vec![call])
    }

    fn unfinished_call(&self, mut cursor: Cursor, functions: &[Function]) -> Option<(String, String)> {
        let function = open_call(&mut cursor, functions).ok()?;
        TAGS.parse_unfinished(cursor, function)
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let mut calls = Vec::new();
        for function in &request.functions {
            let name = literal(&[&function.name, TAGS.close_name].concat());
            calls.push(format!("{name} {}", TAGS.grammar(grammar, function)?));
        }
        let (open, close) = (grammar.marked(OPEN_CALLS), grammar.marked(CLOSE_CALLS));
        Ok(format!("({open} {GAP})? {} {} ({GAP} {close})?", literal(INVOKE), one_of(&calls)))
    }
}

/// Reads a call up to the end of the tag that names its function.
fn open_call<'a>(cursor: &mut Cursor, functions: &'a [Function]) -> Parsed<&'a Function> {
    if cursor.accept(OPEN_CALLS)? {
        cursor.skip_space();
    }
    cursor.expect(INVOKE)?;
    let function = cursor.function(functions)?;
    cursor.expect(TAGS.close_name)?;
    Ok(function)
}
