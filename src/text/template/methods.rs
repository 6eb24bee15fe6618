//! Python's methods, where `pycompat` lacks them, differs, or has no bound on their cost.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::limits::{pay_for_bytes, pay_for_format, pay_for_items};
use super::python::invalid;

pub(super) fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let result = match (value.as_str(), value.kind(), method) {
        (Some(text), ..) => string_method(state, text, method, arguments),
        (_, ValueKind::Seq | ValueKind::Map, "copy") => Ok(value.clone()),
        (_, ValueKind::Map, "get") if arguments.len() == 2 => {
            let found = value.as_object().and_then(|map| map.get_value(&arguments[0]));
            Ok(found.unwrap_or_else(|| arguments[1].clone()))
        }
        (_, ValueKind::Seq, "count") => {
            pay_for_items(state, value.len().unwrap_or(0))?;
            Err(ErrorKind::UnknownMethod.into())
        }
        (_, ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            pay_for_items(state, value.len().unwrap_or(0))?;
            let index = value.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| invalid("the item is not in the list"))
        }
        _ => Err(ErrorKind::UnknownMethod.into()),
    };
    match result {
        Err(error) if error.kind() == ErrorKind::UnknownMethod => {
            minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
        }
        result => result,
    }
}

fn string_method(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let affix = || from_args::<(&str,)>(arguments).map(|(affix,)| affix);
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    Ok(match method {
        "strip" | "lstrip" | "rstrip" => {
            let (characters,) = from_args(arguments)?;
            strip(state, text, characters, [method != "rstrip", method != "lstrip"])?.into()
        }
        "removeprefix" => text.strip_prefix(affix()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(affix()?).unwrap_or(text).into(),
        "partition" => {
            let separator = affix()?;
            triple(text.split_once(separator).map_or([text, "", ""], |(head, tail)| [head, separator, tail]))
        }
        "rpartition" => {
            let separator = affix()?;
            triple(text.rsplit_once(separator).map_or(["", "", text], |(head, tail)| [head, separator, tail]))
        }
        "split" | "rsplit" => split(state, text, method == "rsplit", arguments)?,
        "splitlines" => {
            let (keep_ends,): (Option<bool>,) = from_args(arguments)?;
            list(state, lines(text, keep_ends.unwrap_or(false)))?
        }
        "find" | "rfind" | "index" | "rindex" => match find(text, method.starts_with('r'), arguments)? {
            Some(index) => index.into(),
            None if method.ends_with("find") => (-1).into(),
            None => return Err(invalid("the text is not in the string")),
        },
        "ljust" | "rjust" | "center" | "zfill" => {
            let (width, fill): (i64, Option<char>) = from_args(arguments)?;
            pad(state, text, method, width, fill.unwrap_or(if method == "zfill" { '0' } else { ' ' }))?.into()
        }
        "title" => title(text).into(),
        "join" => {
            let (items,): (&Value,) = from_args(arguments)?;
            super::filters::join(state, items.try_iter()?.map(Ok), text)?.into()
        }
        "format" => {
            pay_for_format(state, text, arguments)?;
            return Err(ErrorKind::UnknownMethod.into());
        }
        _ => return Err(ErrorKind::UnknownMethod.into()),
    })
}

fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1C'..='\x1F').contains(&character)
}

/// Takes `characters`, or else whitespace, from the start and the end as `sides` say.
pub(super) fn strip<'a>(
    state: &State,
    mut text: &'a str,
    characters: Option<&str>,
    sides: [bool; 2],
) -> Result<&'a str, Error> {
    pay_for_bytes(state, text.len().saturating_mul(characters.map_or(0, str::len) / 16))?;
    let is_stripped = |character| characters.map_or(is_space(character), |set| set.contains(character));
    if sides[0] {
        text = text.trim_start_matches(is_stripped);
    }
    Ok(if sides[1] { text.trim_end_matches(is_stripped) } else { text })
}

fn list<'a>(state: &State, parts: impl Iterator<Item = &'a str>) -> Result<Value, Error> {
    parts.map(|part| pay_for_items(state, 1).map(|()| Value::from(part))).collect()
}

fn split(state: &State, text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let (separator, cuts, named): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
    let (separator, cuts) = (separator.or(named.get("sep")?), cuts.or(named.get("maxsplit")?));
    let parts = cuts.and_then(|cuts| usize::try_from(cuts).ok()).map_or(usize::MAX, |cuts| cuts + 1);
    let parts = match (separator, from_end) {
        (Some(""), _) => return Err(invalid("the separator is empty")),
        (Some(separator), false) => list(state, text.splitn(parts, separator))?,
        (Some(separator), true) => list(state, text.rsplitn(parts, separator))?,
        (None, _) => list(state, words(text, parts, from_end))?,
    };
    Ok(if from_end { parts.reverse()?.try_iter()?.collect() } else { parts })
}

/// At most `parts`, of which the last is all that is left.
fn words(mut text: &str, parts: usize, from_end: bool) -> impl Iterator<Item = &str> {
    (0..parts).rev().map_while(move |later_parts| {
        let rest = if from_end { text.trim_end_matches(is_space) } else { text.trim_start_matches(is_space) };
        let cut = if from_end { rest.rsplit_once(is_space).map(|it| (it.1, it.0)) } else { rest.split_once(is_space) };
        let word;
        (word, text) = cut.filter(|_| later_parts > 0).unwrap_or((rest, ""));
        Some(word).filter(|word| !word.is_empty())
    })
}

pub(super) fn lines(mut text: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    let is_end = |character| matches!(character, '\n'..='\r' | '\x1C'..='\x1E' | '\u{85}' | '\u{2028}' | '\u{2029}');
    std::iter::from_fn(move || {
        let (length, end) = text.match_indices(is_end).next().unwrap_or((text.len(), ""));
        let whole = length + if text[length..].starts_with("\r\n") { 2 } else { end.len() };
        let line = &text[..if keep_ends { whole } else { length }];
        text = &text[whole..];
        (whole > 0).then_some(line)
    })
}

/// Counts in characters.
fn find(text: &str, from_end: bool, arguments: &[Value]) -> Result<Option<usize>, Error> {
    let (wanted, start, end): (&str, Option<i64>, Option<i64>) = from_args(arguments)?;
    let length = text.chars().count() as i64;
    let offset = |index: i64| {
        let index = if index < 0 { (length + index).max(0) } else { index };
        text.char_indices().nth(index as usize).map_or(text.len(), |(offset, _)| offset)
    };
    let start = start.map_or(0, offset);
    let part = text.get(start..end.map_or(text.len(), offset));
    let found = part.and_then(|part| if from_end { part.rfind(wanted) } else { part.find(wanted) });
    Ok(found.map(|found| text[..start + found].chars().count()))
}

pub(super) fn pad(state: &State, text: &str, method: &str, width: i64, fill: char) -> Result<String, Error> {
    let width = usize::try_from(width).unwrap_or(0);
    let room = width.saturating_sub(text.chars().count());
    pay_for_bytes(state, room.saturating_mul(fill.len_utf8()))?;
    let before = match method {
        "ljust" => 0,
        "center" => room / 2 + (room & width & 1),
        _ => room,
    };
    let (sign, text) = text.split_at(usize::from(method == "zfill" && text.starts_with(['+', '-'])));
    let fill = |count| fill.to_string().repeat(count);
    Ok([sign, &fill(before), text, &fill(room - before)].concat())
}

/// Unlike Jinja's filter, this starts a word after anything that has no case.
fn title(text: &str) -> String {
    let (mut titled, mut in_word) = (String::new(), false);
    for character in text.chars() {
        if in_word {
            titled.extend(character.to_lowercase())
        } else {
            titled.extend(character.to_uppercase())
        }
        in_word = character.is_lowercase() || character.is_uppercase();
    }
    titled
}
