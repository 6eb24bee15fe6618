//! The parameters of the formats that write each value between two tags, exactly as it is.
//!
//! Where the tag that closes a value is a token, that token ends the value. Otherwise a value may hold the tag, and ends
//! only where the next parameter or the end of the call follows it. The grammar can never refuse such an end, since its
//! first bytes would stay in the value. It mends the call after it instead: a parameter that the tool lacks is read and
//! dropped, and a required one may follow the end of the call.

use serde_json::Value;

use super::cursor::{Cursor, Parsed};
use super::text_arguments::{Arguments, checklist_of};
use super::text_values::Spellings;
use crate::Result;
use crate::text::grammar::{ALWAYS, ANY_TEXT, GAP, Grammar, JsonRules, literal, one_of};
use crate::text::tools::{Function, ToolCall};

pub(super) struct Tags {
    pub open_name: &'static str,
    pub close_name: &'static str,
    /// The tag before a value, unless the value starts just after its name.
    pub open_value: Option<&'static str>,
    pub close_value: &'static str,
    /// The tag after the last parameter.
    pub close_call: &'static str,
}

impl Tags {
    /// Reads the parameters of a call of `function`, and the tag that closes it.
    pub(super) fn parse(&self, cursor: &mut Cursor, function: &Function) -> Parsed<ToolCall> {
        let mut arguments = Arguments::new(function);
        self.read(cursor, &mut arguments)?;
        Ok(arguments.into_call())
    }

    /// As [`parse`](Self::parse), for a call that is still being written.
    pub(super) fn parse_unfinished(&self, mut cursor: Cursor, function: &Function) -> Option<(String, String)> {
        let mut arguments = Arguments::new(function);
        let outcome = self.read(&mut cursor, &mut arguments);
        arguments.into_unfinished(outcome)
    }

    fn read(&self, cursor: &mut Cursor, arguments: &mut Arguments) -> Parsed<()> {
        let mut goes_on = self.read_next_tag(cursor)?;
        while goes_on || arguments.lack_a_required_one() {
            if !goes_on {
                cursor.skip_space().expect(self.open_name)?;
            }
            let (name, ()) = cursor.until(|cursor| cursor.expect(self.close_name))?;
            if let Some(tag) = self.open_value {
                cursor.skip_space().expect(tag)?;
            }
            goes_on = arguments.read_value(cursor, &name, "", |cursor, _| {
                cursor.expect(self.close_value)?;
                self.read_next_tag(cursor)
            })?;
        }
        Ok(())
    }

    /// Reads the start of a parameter or the end of the call, and says whether it was a parameter.
    fn read_next_tag(&self, cursor: &mut Cursor) -> Parsed<bool> {
        if cursor.skip_space().optional(|cursor| cursor.expect_spelt(self.open_name))?.is_some() {
            return Ok(true);
        }
        cursor.expect_spelt(self.close_call)?;
        Ok(false)
    }

    /// An expression for what [`parse`](Self::parse) reads.
    pub(super) fn grammar(&self, grammar: &mut Grammar, function: &Function) -> Result<String> {
        let (named, checklist) = (&function.parameters.named, checklist_of(function)?);
        // Each of these rules carries the checklist's state, and is named for the place where it starts.
        let [between, after_open, after_close, in_free_text] = [(); 4].map(|()| grammar.reserve());
        let [open_name, close_name, close_value, close_call] =
            [self.open_name, self.close_name, self.close_value, self.close_call].map(|tag| grammar.marked(tag));
        let to_value = match self.open_value {
            Some(tag) => format!("{close_name} {GAP} {}", grammar.marked(tag)),
            None => close_name,
        };

        let mut json = JsonRules::new(&function.schema);
        let mut value = |grammar: &mut Grammar, subschema: &Value, state: &str| -> Result<String> {
            let Spellings::Limited { text, json: allows_json } = Spellings::of(&function.schema, subschema) else {
                return Ok(format!("{to_value} {in_free_text}::{state}"));
            };
            let mut alternatives = Vec::from_iter(text.map(|text| self.limited_text(grammar, &text)));
            if allows_json {
                alternatives.push(format!("{} {close_value}", json.value(grammar, subschema)?));
            }
            Ok(format!("{to_value} {} {between}::{state}", one_of(&alternatives)))
        };
        let mut parameters = Vec::new();
        for (index, parameter) in named.iter().enumerate() {
            let value = value(grammar, &parameter.schema, &checklist.with(index))?;
            parameters.push((format!("{} {value}", literal(&parameter.name)), checklist.lacks(index)));
        }
        let any_name = r#"/[^<>"\n]{1,128}/"#;
        let mut has_room = checklist.has_room();
        if let Some(others) = &function.parameters.others {
            let taken: String = named.iter().map(|it| format!(" & ~{}", literal(&it.name))).collect();
            let name = grammar.lexeme(&format!("{any_name}{taken}"));
            parameters.push((format!("{name} {}", value(grammar, others, "_")?), ALWAYS.into()));
            has_room = ALWAYS.into();
        }
        parameters.push((format!("{any_name} {to_value} {in_free_text}::_"), format!("not({has_room})")));

        let mut free_texts = Vec::new();
        if grammar.has_token(self.close_value) {
            free_texts.push((format!("{ANY_TEXT} {close_value} {between}::_"), ALWAYS.into()));
        } else {
            for (next_tag, then) in [(self.open_name, &after_open), (self.close_call, &after_close)] {
                let text = grammar.text_through(&format!(r"{close_value} /[ \t\r\n\x0C]*/ {}", literal(next_tag)));
                free_texts.push((format!("{text} {then}::_"), ALWAYS.into()));
            }
        }

        let (is_satisfied, next_parameter) = (checklist.is_satisfied(), format!("{GAP} {open_name} {after_open}::_"));
        let mend = (next_parameter.clone(), format!("not({is_satisfied})"));
        grammar.define_with_state(&after_close, &[(r#""""#.into(), is_satisfied.clone()), mend]);
        grammar
            .define_with_state(&between, &[(format!("{GAP} {close_call}"), is_satisfied), (next_parameter, has_room)]);
        grammar.define_with_state(&after_open, &parameters);
        grammar.define_with_state(&in_free_text, &free_texts);
        Ok(grammar.rule(&format!("{between}::0x0")))
    }

    /// An expression for a value that fits the lexeme `text`, with its closing tag.
    fn limited_text(&self, grammar: &mut Grammar, text: &str) -> String {
        let close = grammar.marked(self.close_value);
        if grammar.has_token(self.close_value) {
            format!("{} {close}", grammar.lexeme(text))
        } else {
            grammar.lexeme(&format!("({text} & ~({ANY_TEXT} {close} {ANY_TEXT})) {close}"))
        }
    }
}
