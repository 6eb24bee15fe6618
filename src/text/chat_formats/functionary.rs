//! Functionary 3.1: `<function=f>{}</function>`.

use super::cursor::{Cursor, Parsed};
use super::json_call::{arguments_so_far, parse_arguments};
use super::{CallRequest, ChatFormat};
use crate::Result;
use crate::text::grammar::{GAP, Grammar, JsonRules, literal, one_of};
use crate::text::tools::{Function, ToolCall};

const OPEN: &str = "<function=";
const CLOSE: &str = "</function>";

#[derive(Debug)]
pub(super) struct Functionary;

impl ChatFormat for Functionary {
    fn markers(&self) -> &'static [&'static str] {
        &[]
    }

    /// No token marks a call, so in prose only an offered name and a brace tell one.
    fn begin_call(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<()> {
        enter_arguments(cursor, functions)?;
        cursor.expect("{")
    }

    fn begin_expected_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        cursor.expect(OPEN)
    }

    fn parse_calls(&self, cursor: &mut Cursor, functions: &[Function]) -> Parsed<Vec<ToolCall>> {
        let name = enter_arguments(cursor, functions)?;
        let call = parse_arguments(cursor, name)?;
        cursor.accept_closing(CLOSE)?;
        Ok(vec![call])
    }

    fn unfinished_call(&self, mut cursor: Cursor, functions: &[Function]) -> Option<(String, String)> {
        Some((enter_arguments(&mut cursor, functions).ok()?, arguments_so_far(cursor)?))
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let mut calls = Vec::new();
        for function in &request.functions {
            let arguments = JsonRules::arguments(grammar, &function.schema)?;
            calls.push(format!(r#"{} ">" {arguments}"#, literal(&function.name)));
        }
        Ok(format!("{} {} ({GAP} {})?", literal(OPEN), one_of(&calls), literal(CLOSE)))
    }
}

/// Reads a call up to its arguments, and returns its name.
fn enter_arguments(cursor: &mut Cursor, functions: &[Function]) -> Parsed<String> {
    cursor.expect(OPEN)?;
    let function = cursor.function(functions)?;
    cursor.expect(">")?;
    Ok(function.name.clone())
}
