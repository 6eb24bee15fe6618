//! Muse Glimmer. A reply is a row of messages, each with a recipient: `self` for reasoning, `user` for the answer, and a
//! function for a call. A call's message is
//! `<atem:function_calls><atem:invoke name="f"><atem:parameter name="key">value</atem:parameter></atem:invoke></atem:function_calls>`.

use serde_json::{Map, Value};

use super::cursor::{Cursor, Miss, Parsed};
use super::reasoning::effort_up_to;
use super::tagged_values::Tags;
use super::{CallRequest, ChatFormat, ReasoningSyntax, THINK_TAGS};
use crate::text::grammar::{GAP, Grammar, literal, one_of};
use crate::text::tools::{Function, ToolCall};
use crate::{Error, Result};

const RECIPIENT: &str = "to=";
/// The recipients that are no functions.
const RESERVED: [&str; 2] = ["self", "user"];
const MESSAGE: &str = "<|message|>";
const END_OF_MESSAGE: &str = "<|eom|>";
const OPEN_CALLS: &str = "<atem:function_calls>";
const CLOSE_CALLS: &str = "</atem:function_calls>";
const TAGS: Tags = Tags {
    open_name: r#"<atem:parameter name=""#,
    close_name: r#"">"#,
    open_value: None,
    close_value: "</atem:parameter>",
    close_call: "</atem:invoke>",
};

static REASONING: ReasoningSyntax = ReasoningSyntax {
    lead: " ",
    open: "to=self<|message|>",
    close: END_OF_MESSAGE,
    may_reopen: true,
    framing: &["<|start|>assistant", END_OF_MESSAGE],
    answer_headers: &[" to=user<|message|>", "to=user<|message|>", MESSAGE],
    translate: set_strength,
    ..THINK_TAGS
};

fn set_strength(variables: &mut Map<String, Value>) {
    if let Some(effort) = effort_up_to("xhigh", variables) {
        variables.entry("reasoning_strength").or_insert(effort);
    }
}

#[derive(Debug)]
pub(super) struct Muse;

impl ChatFormat for Muse {
    fn markers(&self) -> &'static [&'static str] {
        &["<|start|>", MESSAGE, END_OF_MESSAGE]
    }

    fn reasoning(&self) -> &'static ReasoningSyntax {
        &REASONING
    }

    fn begin_call(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<()> {
        parse_header(cursor, functions).map(drop)
    }

    fn begin_expected_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        cursor.expect(RECIPIENT)?;
        for reserved in RESERVED {
            let mut header = *cursor;
            if header.accept(reserved)? && header.accept(MESSAGE)? {
                return Err(Miss::Mismatch);
            }
        }
        Ok(())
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
        let (open, close) = (literal(OPEN_CALLS), literal(CLOSE_CALLS));
        let mut calls = Vec::new();
        for function in &request.functions {
            let name = &function.name;
            if RESERVED.contains(&name.as_str()) {
                return Err(Error::InvalidInput(format!("this model cannot call a tool named {name:?}: rename it")));
            }
            // The space belongs to the header's lexeme, as it does in the other headers that may come here.
            let headers = ["", " "].map(|space| grammar.marked(&format!("{space}{RECIPIENT}{name}{MESSAGE}")));
            let (invoke, parameters) = (literal(&invoke_tag(function)), TAGS.grammar(grammar, function)?);
            calls.push(format!("{} {GAP} {open} {GAP} {invoke} {parameters}", one_of(&headers)));
        }
        Ok(format!("{} {GAP} {close}", one_of(&calls)))
    }
}

fn invoke_tag(function: &Function) -> String {
    format!(r#"<atem:invoke name="{}">"#, function.name)
}

fn parse_header<'a>(cursor: &mut Cursor, functions: &'a [Function]) -> Parsed<&'a Function> {
    cursor.expect(RECIPIENT)?;
    let function = cursor.function(functions)?;
    cursor.expect(MESSAGE)?;
    Ok(function)
}

/// Reads a call up to its first parameter.
fn open_call<'a>(cursor: &mut Cursor, functions: &'a [Function]) -> Parsed<&'a Function> {
    let function = parse_header(cursor, functions)?;
    cursor.skip_space().expect(OPEN_CALLS)?;
    cursor.skip_space().expect(&invoke_tag(function))?;
    Ok(function)
}
