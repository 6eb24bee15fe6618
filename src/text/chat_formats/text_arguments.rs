//! The arguments of a call that writes each between tags of its own.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::cursor::{Cursor, Miss, Parsed};
use super::text_values::{may_be_a_string, start_of_json, to_json};
use crate::text::grammar::Checklist;
use crate::text::schema::Rigour;
use crate::text::tools::{Function, ToolCall};
use crate::{Error, Result};

/// The parameters of a call so far, as names and texts.
pub(super) struct Arguments<'a> {
    pub function: &'a Function,
    written: Vec<(String, String)>,
    /// Whether more of the last one's text may come.
    is_last_unfinished: bool,
}

impl<'a> Arguments<'a> {
    pub(super) fn new(function: &'a Function) -> Self {
        Self { function, written: Vec::new(), is_last_unfinished: false }
    }

    /// Reads the value of the parameter `name`, and then its `end`. A `lead` at its start is no part of it. If the text runs
    /// out, it keeps what is settled.
    pub(super) fn read_value<T>(
        &mut self,
        cursor: &mut Cursor,
        name: &str,
        lead: &str,
        end: impl Fn(&mut Cursor, &Self) -> Parsed<T>,
    ) -> Parsed<T> {
        let (start, Function { parameters, schema, .. }) = (cursor.offset, self.function);
        // A value that can only be JSON may hold any tag in its strings.
        if parameters.schema_of(name).is_some_and(|it| !may_be_a_string(schema, it)) {
            cursor.optional(Cursor::json::<IgnoredAny>)?;
        }
        self.written.push((name.into(), String::new()));
        let end = cursor.search(|cursor| end(cursor, self));
        let value = cursor.text(start..end.start);
        if let Some((_, text)) = self.written.last_mut() {
            text.push_str(value.strip_prefix(lead).unwrap_or(&value));
        }
        self.is_last_unfinished = end.found.is_err();
        end.found
    }

    pub(super) fn have(&self, name: &str) -> bool {
        self.written.iter().any(|(written, _)| written == name)
    }

    pub(super) fn lack_a_required_one(&self) -> bool {
        self.function.parameters.named.iter().any(|parameter| parameter.is_required && !self.have(&parameter.name))
    }

    pub(super) fn into_call(self) -> ToolCall {
        ToolCall::with_fresh_id(self.function.name.clone(), self.json_so_far() + "}")
    }

    /// The call's name and the start of its arguments, unless the `outcome` of reading them shows that it is no call.
    pub(super) fn into_unfinished(self, outcome: Parsed<()>) -> Option<(String, String)> {
        (outcome != Err(Miss::Mismatch)).then(|| (self.function.name.clone(), self.json_so_far()))
    }

    /// The object without its closing brace. It leaves out a parameter that is repeated, or that the tool does not take.
    fn json_so_far(&self) -> String {
        let mut members = Vec::new();
        for (index, (name, text)) in self.written.iter().enumerate() {
            let is_repeated = self.written[..index].iter().any(|(earlier, _)| earlier == name);
            if let Some(subschema) = self.function.parameters.schema_of(name).filter(|_| !is_repeated) {
                let value = if self.is_last_unfinished && index + 1 == self.written.len() {
                    start_of_json(text)
                } else {
                    to_json(text, &self.function.schema, subschema)
                };
                members.push(format!("{}:{value}", Value::from(name.as_str())));
            }
        }
        format!("{{{}", members.join(","))
    }
}

/// The checklist of a function's parameters. It is an error if a list of them cannot stand for its schema.
pub(super) fn checklist_of(function: &Function) -> Result<Checklist> {
    let is_required: Vec<_> = function.parameters.named.iter().map(|parameter| parameter.is_required).collect();
    let is_enough = function.parameters.is_exact || function.schema.rigour != Rigour::Strict;
    Checklist::new(&is_required).filter(|_| is_enough).ok_or_else(|| {
        let fault = "must list its properties at the top of its schema, and require at most 64, for this model";
        Error::InvalidInput(format!("the tool {:?} {fault}", function.name))
    })
}
