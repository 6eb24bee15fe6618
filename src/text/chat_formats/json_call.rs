//! The pieces that formats share whose calls are written in JSON.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::CallRequest;
use super::cursor::{Cursor, Miss, Parsed};
use crate::Result;
use crate::text::ToolCall;
use crate::text::grammar::{Grammar, JsonRules, Member, json_object, literal, one_of, too_complex};

/// A call as one object, `{"name": "f", "arguments": {}}`. Its arguments are kept to the letter.
#[derive(Deserialize)]
pub(super) struct CallObject<'a> {
    name: String,
    #[serde(alias = "parameters", borrow)]
    arguments: Option<&'a RawValue>,
}

impl CallObject<'_> {
    pub(super) fn into_call(self) -> Parsed<ToolCall> {
        call_with(self.name, self.arguments.map_or("{}", RawValue::get))
    }
}

/// Reads a [`CallObject`] up to its arguments, and returns its name. It is a mismatch if the name comes later.
pub(super) fn enter_call_object(cursor: &mut Cursor) -> Parsed<String> {
    cursor.skip_space().expect("{")?;
    let mut name = None;
    loop {
        let key: String = cursor.json()?;
        cursor.skip_space().expect(":")?;
        match key.as_str() {
            "arguments" | "parameters" => return name.ok_or(Miss::Mismatch),
            "name" => name = Some(cursor.json()?),
            _ => _ = cursor.json::<String>()?,
        }
        cursor.skip_space().expect(",")?;
    }
}

/// Reads a list of one [`CallObject`] or more.
pub(super) fn parse_call_list(cursor: &mut Cursor) -> Parsed<Vec<ToolCall>> {
    let calls: Vec<CallObject> = cursor.json()?;
    if calls.is_empty() {
        return Err(Miss::Mismatch);
    }
    calls.into_iter().map(CallObject::into_call).collect()
}

/// Reads the object of arguments that follows a call's `name`.
pub(super) fn parse_arguments(cursor: &mut Cursor, name: String) -> Parsed<ToolCall> {
    let mut opening = *cursor;
    opening.skip_space().expect("{")?;
    call_with(name, cursor.json::<&RawValue>()?.get())
}

/// What has come of the object of arguments at the cursor.
pub(super) fn arguments_so_far(mut cursor: Cursor) -> Option<String> {
    let start = cursor.skip_space().offset;
    match cursor.json::<IgnoredAny>() {
        Ok(_) => Some(cursor.text(start..cursor.offset).into_owned()),
        Err(Miss::Unfinished) => Some(cursor.text(start..).into_owned()),
        Err(Miss::Mismatch) => None,
    }
}

fn call_with(name: String, arguments: &str) -> Parsed<ToolCall> {
    if arguments.starts_with('{') { Ok(ToolCall::with_fresh_id(name, arguments.into())) } else { Err(Miss::Mismatch) }
}

/// An expression for a [`CallObject`] of any function in `request`. `needs_arguments` demands their key even of a
/// function that requires none.
pub(super) fn call_object_grammar(
    grammar: &mut Grammar,
    request: &CallRequest,
    needs_arguments: bool,
) -> Result<String> {
    let mut calls = Vec::new();
    for function in &request.functions {
        let is_required = needs_arguments || !function.may_go_without_arguments();
        let arguments = Member {
            key: one_of(&[literal(r#""arguments""#), literal(r#""parameters""#)]),
            value: JsonRules::arguments(grammar, &function.schema)?,
            is_required,
        };
        // Mistral's models add an id to the object, and Llama's a type.
        let members = [
            Member::constant("name", &function.name),
            arguments,
            Member::new("id", r#"/"[A-Za-z0-9_-]{1,40}"/"#.into(), false),
            Member { is_required: false, ..Member::constant("type", "function") },
        ];
        calls.push(json_object(grammar, &members, None).ok_or_else(too_complex)?);
    }
    Ok(grammar.rule(&one_of(&calls)))
}

/// An expression for what [`parse_call_list`] reads.
pub(super) fn call_list_grammar(grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
    let (call, space) = (call_object_grammar(grammar, request, false)?, grammar.json_space());
    let more = if request.single { String::new() } else { format!(r#"("," {space} {call} {space})*"#) };
    Ok(format!(r#""[" {space} {call} {space} {more} "]""#))
}
