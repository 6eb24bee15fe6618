//! Writes grammars in llguidance's dialect of Lark.
//!
//! Its lexer is greedy and never backs up. So where two alternatives start alike, their lexemes must end at the same
//! bytes: punctuation and white space are lexemes of their own.

mod checklist;
mod json;
mod json_number;
mod json_object;
mod json_string;
mod notation;
mod reply;

use std::collections::HashMap;

use serde_json::Value;

pub(super) use self::checklist::{ALWAYS, Checklist};
pub(super) use self::json::JsonRules;
pub(super) use self::json_object::{Member, json_object};
pub(super) use self::notation::Notation;
pub(super) use self::reply::{Demand, Entry, Syntax};
use super::chat_formats::{Markers, Segment};
use crate::{Error, Result};

/// Any text, or none.
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";
/// Optional white space between the tags of a call. It is bounded, so that a model cannot fill its reply with it.
pub(super) const GAP: &str = r"/[ \t\r\n]{1,16}/?";
/// A short pattern can have many spellings, and alternatives repeat what stands beside them. This bounds both.
const MAX_GRAMMAR_BYTES: usize = 16 << 20;

/// The rules of a grammar. Its methods return expressions over them.
pub(super) struct Grammar {
    markers: Markers,
    text: String,
    rule_count: usize,
    /// The name of each rule by its definition, so that none is compiled twice.
    names: HashMap<String, String>,
}

impl Grammar {
    fn new(markers: Markers) -> Self {
        Self { markers, text: String::new(), rule_count: 0, names: HashMap::new() }
    }

    /// `text`, in which a marker that the vocabulary has must be that token.
    pub(super) fn marked(&self, text: &str) -> String {
        let segments = self.markers.split(text).into_iter().map(|segment| match segment {
            Segment::Text(text) => literal(text),
            Segment::Marker(marker) => format!("<[{}]>", marker.token),
        });
        format!("({})", segments.collect::<Vec<_>>().join(" "))
    }

    /// Whether the vocabulary has `marker` as one token.
    pub(super) fn has_token(&self, marker: &str) -> bool {
        self.markers.spelt(marker).is_some()
    }

    pub(super) fn rule(&mut self, body: &str) -> String {
        self.add("rule", "", body)
    }

    /// A single lexeme, whose `body` may use `&` and `~`.
    pub(super) fn lexeme(&mut self, body: &str) -> String {
        self.add("LEXEME", "", body)
    }

    /// Any text, to the end of the first match of the lexeme `end`.
    pub(super) fn text_through(&mut self, end: &str) -> String {
        self.add("rule", "[lazy]", &format!("{ANY_TEXT} ({end})"))
    }

    /// A name for a rule that is defined later, since rules refer to each other in circles.
    pub(super) fn reserve(&mut self) -> String {
        self.rule_count += 1;
        format!("rule{}", self.rule_count)
    }

    pub(super) fn define(&mut self, name: &str, body: &str) {
        self.text.extend([name, ": ", body, "\n"]);
    }

    /// Defines a rule that carries the state of a [`Checklist`]. Each alternative is an expression and its condition.
    pub(super) fn define_with_state(&mut self, name: &str, alternatives: &[(String, String)]) {
        let alternatives: Vec<_> = alternatives.iter().map(|(body, when)| format!("{body} %if {when}")).collect();
        self.define(&format!("{name}::_"), &alternatives.join("\n | "));
    }

    fn add(&mut self, prefix: &str, attributes: &str, body: &str) -> String {
        let definition = format!("{prefix}{attributes}: {body}");
        if let Some(name) = self.names.get(&definition) {
            return name.clone();
        }
        self.rule_count += 1;
        let name = format!("{prefix}{}", self.rule_count);
        self.define(&format!("{name}{attributes}"), body);
        self.names.insert(definition, name.clone());
        name
    }

    fn check_size(&self) -> Result<()> {
        if self.text.len() > MAX_GRAMMAR_BYTES { Err(too_complex()) } else { Ok(()) }
    }
}

/// `text` in whatever tokens. Lark's strings are JSON's, so no text can break out of one.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7F', r"\u007f")
}

pub(super) fn one_of(alternatives: &[String]) -> String {
    format!("({})", alternatives.join(" | "))
}

pub(super) fn too_complex() -> Error {
    let fault = "the JSON schema cannot be enforced: it is too large or too complex, or no value fits it";
    Error::InvalidInput(fault.into())
}
