//! DeepSeek V3 and R1: `<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>`.
//!
//! A turn's calls share the outer markers. Each is read by itself all the same, so that it is given as soon as it ends.

use super::cursor::{Cursor, Parsed};
use super::json_call::{arguments_so_far, parse_arguments};
use super::{CallRequest, ChatFormat};
use crate::Result;
use crate::text::grammar::{GAP, Grammar, JsonRules, literal, one_of};
use crate::text::tools::{Function, ToolCall};

const OPEN_CALLS: &str = "<｜tool▁calls▁begin｜>";
const CLOSE_CALLS: &str = "<｜tool▁calls▁end｜>";
const OPEN: &str = "<｜tool▁call▁begin｜>";
const CLOSE: &str = "<｜tool▁call▁end｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";

#[derive(Debug)]
pub(super) enum DeepSeek {
    /// The form of V3.1 and later.
    Bare,
    /// The form of V3 and R1. The name follows `function<｜tool▁sep｜>`, and the arguments are in a block of Markdown.
    Fenced,
}

impl DeepSeek {
    /// What stands before a call's name, between that and its arguments, and after them, with no white space at the ends
    /// of the arguments.
    fn around_name(&self) -> [&'static str; 3] {
        match self {
            Self::Bare => [OPEN, SEPARATOR, CLOSE],
            Self::Fenced => ["<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json", "```<｜tool▁call▁end｜>"],
        }
    }

    /// Reads a call up to its arguments, and returns its name.
    fn enter_arguments(&self, cursor: &mut Cursor) -> Parsed<String> {
        let [before_name, after_name, _] = self.around_name();
        cursor.accept(OPEN_CALLS)?;
        cursor.skip_space().expect(before_name)?;
        let name = cursor.name()?;
        cursor.expect(after_name)?;
        Ok(name)
    }
}

impl ChatFormat for DeepSeek {
    fn markers(&self) -> &'static [&'static str] {
        &[OPEN_CALLS, CLOSE_CALLS, OPEN, CLOSE, SEPARATOR]
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        if cursor.accept(OPEN_CALLS)? { Ok(()) } else { cursor.expect(OPEN) }
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        let [.., after_arguments] = self.around_name();
        let name = self.enter_arguments(cursor)?;
        let call = parse_arguments(cursor, name)?;
        cursor.accept_closing(after_arguments)?;
        cursor.accept_closing(CLOSE_CALLS)?;
        Ok(vec![call])
    }

    fn unfinished_call(&self, mut cursor: Cursor, _: &[Function]) -> Option<(String, String)> {
        Some((self.enter_arguments(&mut cursor).ok()?, arguments_so_far(cursor)?))
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let [before_name, after_name, after_arguments] = self.around_name().map(|text| grammar.marked(text));
        let mut calls = Vec::new();
        for function in &request.functions {
            let arguments = JsonRules::arguments(grammar, &function.schema)?;
            calls.push(format!("{} {after_name} {GAP} {arguments}", literal(&function.name)));
        }
        let (open, close) = (grammar.marked(OPEN_CALLS), grammar.marked(CLOSE_CALLS));
        Ok(format!("({open} {GAP})? {before_name} {} {GAP} {after_arguments} ({GAP} {close})?", one_of(&calls)))
    }

    fn takes_null_beside_calls(&self) -> bool {
        true
    }

    fn instruction(&self) -> Option<&'static str> {
        Some(match self {
            Self::Bare => {
                "Write your calls in this form, with a JSON object for each one's arguments:\n\
                 <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            }
            Self::Fenced => {
                "Write your calls in this form, with a JSON object for each one's arguments:\n\
                 <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```\
                 <｜tool▁call▁end｜><｜tool▁calls▁end｜>"
            }
        })
    }
}
