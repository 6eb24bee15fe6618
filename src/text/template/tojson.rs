//! The `tojson` filter of `transformers`, which is Python's `json.dumps` with `ensure_ascii` off by default.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::filters::Generator;
use super::limits::{check_value, pay_for_bytes};
use super::python::{self, MAX_GROWTH};

const MAX_INDENT: usize = 1024;

/// `ensure_ascii` comes first, so `tojson(4)` does not indent as it does in Jinja.
pub(super) fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = match indent.or(options.get("indent")?) {
        None => None,
        Some(indent) if indent.as_str().is_some() => Some(indent.to_string()),
        Some(indent) => match indent.as_usize() {
            Some(width @ ..=MAX_INDENT) => Some(" ".repeat(width)),
            _ => return Err(invalid(format!("cannot indent by {indent}"))),
        },
    };
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("needs two separators".into()))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let flag = |name| options.get::<Option<Value>>(name).map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let ensure_ascii = flag("ensure_ascii")? || ensure_ascii.is_some_and(|flag| flag.is_true());
    let sort_keys = flag("sort_keys")?;
    options.assert_all_used()?;

    check_value(state, value)?;
    let mut writer = Writer { json: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    writer.value(state, value, 0)?;
    Ok(writer.json)
}

fn invalid(reason: String) -> Error {
    python::invalid(format!("tojson {reason}"))
}

struct Writer {
    json: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Writer {
    fn value(&mut self, state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        pay_for_bytes(state, self.comma.len() + self.colon.len())?;
        match value.kind() {
            ValueKind::String => self.string(state, value.as_str().unwrap_or_default())?,
            _ if value.downcast_object_ref::<Generator>().is_some() => {
                return Err(invalid("cannot write a generator: pass it through `list`".into()));
            }
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.checked().map(|item| Ok((None, item?)));
                self.container(state, ['[', ']'], items, depth)?;
            }
            ValueKind::Map => {
                let mut keys = value.try_iter()?.checked().collect::<Result<Vec<_>, _>>()?;
                if self.sort_keys {
                    keys.sort();
                }
                let items = keys.iter().map(|key| Ok((Some(key), value.get_item(key)?)));
                self.container(state, ['{', '}'], items, depth)?;
            }
            _ => self.json += &scalar(value)?,
        }
        Ok(())
    }

    fn container<'a>(
        &mut self,
        state: &State,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Result<(Option<&'a Value>, Value), Error>>,
        depth: usize,
    ) -> Result<(), Error> {
        self.json.push(open);
        let mut empty = true;
        for item in items {
            let (key, value) = item?;
            if !std::mem::take(&mut empty) {
                self.json += &self.comma;
            }
            self.new_line(state, depth + 1)?;
            if let Some(key) = key {
                match key.as_str() {
                    Some(key) => self.string(state, key)?,
                    None => self.string(state, &scalar(key)?)?,
                }
                self.json += &self.colon;
            }
            self.value(state, &value, depth + 1)?;
        }
        if !empty {
            self.new_line(state, depth)?;
        }
        self.json.push(close);
        Ok(())
    }

    fn new_line(&mut self, state: &State, depth: usize) -> Result<(), Error> {
        if let Some(indent) = &self.indent {
            pay_for_bytes(state, indent.len() * depth)?;
            self.json.push('\n');
            self.json.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
        Ok(())
    }

    fn string(&mut self, state: &State, text: &str) -> Result<(), Error> {
        pay_for_bytes(state, MAX_GROWTH * text.len())?;
        self.json.push('"');
        for character in text.chars() {
            match character {
                '"' | '\\' => self.json.extend(['\\', character]),
                '\n' => self.json += r"\n",
                '\r' => self.json += r"\r",
                '\t' => self.json += r"\t",
                '\x08' => self.json += r"\b",
                '\x0C' => self.json += r"\f",
                _ if character < ' ' || (self.ensure_ascii && character > '~') => {
                    for unit in character.encode_utf16(&mut [0; 2]) {
                        // Writing to a `String` cannot fail.
                        let _ = write!(self.json, "\\u{unit:04x}");
                    }
                }
                _ => self.json.push(character),
            }
        }
        self.json.push('"');
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => Ok(python::float(value.clone().try_into()?).replace("inf", "Infinity")),
        kind => Err(invalid(format!("cannot write a value of type {kind}"))),
    }
}
