//! Apriel and Nemotron Nano 2: `[{"name": "f", "arguments": {}}]` between two tags.

use super::cursor::{Cursor, Parsed};
use super::json_call::{call_list_grammar, parse_call_list};
use super::{CallRequest, ChatFormat, ReasoningSyntax, THINK_TAGS};
use crate::Result;
use crate::text::grammar::{GAP, Grammar};
use crate::text::tools::{Function, ToolCall};

static APRIEL_REASONING: ReasoningSyntax = ReasoningSyntax {
    open: "Here are my reasoning steps:",
    close: "[BEGIN FINAL RESPONSE]",
    around_answer: &["[END FINAL RESPONSE]"],
    ..THINK_TAGS
};

#[derive(Debug)]
pub(super) enum TaggedList {
    Apriel,
    NemotronNano2,
}

impl TaggedList {
    fn tags(&self) -> &'static [&'static str; 2] {
        match self {
            Self::Apriel => &["<tool_calls>", "</tool_calls>"],
            Self::NemotronNano2 => &["<TOOLCALL>", "</TOOLCALL>"],
        }
    }
}

impl ChatFormat for TaggedList {
    fn markers(&self) -> &'static [&'static str] {
        match self {
            Self::Apriel => &["<tool_calls>", "</tool_calls>", "[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"],
            Self::NemotronNano2 => self.tags(),
        }
    }

    fn reasoning(&self) -> &'static ReasoningSyntax {
        match self {
            Self::Apriel => &APRIEL_REASONING,
            Self::NemotronNano2 => &THINK_TAGS,
        }
    }

    fn begin_call(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<()> {
        let [open, _] = self.tags();
        cursor.expect(open)?;
        cursor.skip_space().expect("[")
    }

    fn parse_calls(&self, cursor: &mut Cursor, _: &[Function]) -> Parsed<Vec<ToolCall>> {
        let [open, close] = self.tags();
        cursor.expect(open)?;
        let calls = parse_call_list(cursor)?;
        cursor.accept_closing(close)?;
        Ok(calls)
    }

    fn call_grammar(&self, grammar: &mut Grammar, request: &CallRequest) -> Result<String> {
        let [open, close] = self.tags().map(|tag| grammar.marked(tag));
        Ok(format!("{open} {GAP} {} ({GAP} {close})?", call_list_grammar(grammar, request)?))
    }
}
