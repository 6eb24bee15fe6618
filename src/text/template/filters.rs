//! Jinja's filters, where minijinja lacks them, differs, or has no bound on their cost.

use std::borrow::Cow;
use std::sync::Arc;

use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Rest, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};

use super::hooks::checked;
use super::limits::{pay_for_bytes, pay_for_format, pay_for_items};
use super::methods;
use super::python::{self, with_text};

type Arguments = Rest<ValueOrKwargs>;

pub(super) fn install(environment: &mut Environment) {
    // Jinja has none of these, and each can multiply a value's size unchecked.
    for name in ["zip", "chain", "split", "lines"] {
        environment.remove_filter(name);
    }
    environment.add_filter("tojson", super::tojson::tojson);
    environment.add_filter("string", python::text);
    environment.add_filter("pprint", python::text);
    environment.add_filter("join", join_items);
    environment.add_filter("indent", indent);
    environment.add_filter("truncate", truncate);
    environment.add_filter("striptags", minijinja_contrib::filters::striptags);
    environment.add_filter("float", |state: &State, value: &Value, default: Option<Value>, named: Kwargs| {
        let default = default.or(named.get("default")?).unwrap_or(0.0.into());
        filters::float(state, value, Some(default), named)
    });
    environment.add_filter(
        "int",
        |state: &State, value: &Value, default: Option<Value>, base: Option<u32>, named: Kwargs| {
            let default = default.or(named.get("default")?).unwrap_or(0.into());
            filters::int(state, value, Some(default), base, named)
        },
    );
    environment.add_filter("format", |state: &State, pattern: &str, values: Arguments| {
        let values = values.into_values();
        pay_for_format(state, pattern, &values)?;
        minijinja::formatting::format(minijinja::formatting::FormatStyle::Printf, pattern, &values)
    });
    environment.add_filter("trim", |state: &State, value: &Value, characters: Option<&str>| {
        with_text(state, value, |text| Ok(Value::from(methods::strip(state, text, characters, [true; 2])?)))
    });
    environment.add_filter("center", |state: &State, value: &Value, width: Option<i64>| {
        with_text(state, value, |text| methods::pad(state, text, "center", width.unwrap_or(80), ' '))
    });
    environment.add_filter("wordcount", |text: &str| {
        text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty()).count()
    });
    type Regroup = fn(&State, Value, usize, Option<Value>) -> Result<Value, Error>;
    for (name, filter) in [("batch", filters::batch as Regroup), ("slice", filters::slice)] {
        environment.add_filter(name, move |state: &State, items: Value, count: usize, filler: Option<Value>| {
            checked(state, filter(state, items, count, filler)?)
        });
    }
    for name in ["default", "d"] {
        environment.add_filter(name, default);
    }
    for name in ["escape", "e"] {
        environment.add_filter(name, |state: &State, value: &Value| match value.is_safe() {
            true => Ok(value.clone()),
            false => with_text(state, value, |text| python::escape(state, text)).map(Value::from_safe_string),
        });
    }
    install_generators(environment);
}

fn install_generators(environment: &mut Environment) {
    environment.add_filter("map", |state: &mut State, items: Value, arguments: Arguments| {
        let items = Generator::value(filters::map(state, items, arguments)?);
        checked(state, items)
    });
    for (name, filter) in
        [("select", filters::select as fn(&mut State, _, Option<Cow<str>>, _) -> _), ("reject", filters::reject)]
    {
        environment.add_filter(
            name,
            move |state: &mut State, items: Value, test: Option<Cow<str>>, rest: Arguments| {
                filter(state, items, test, rest).map(Generator::value)
            },
        );
    }
    type ByAttribute = fn(&mut State, Value, Cow<str>, Option<Cow<str>>, Arguments) -> Result<Vec<Value>, Error>;
    for (name, filter) in [("selectattr", filters::selectattr as ByAttribute), ("rejectattr", filters::rejectattr)] {
        environment.add_filter(
            name,
            move |state: &mut State, items: Value, attribute: Cow<str>, test: Option<Cow<str>>, rest: Arguments| {
                filter(state, items, attribute, test, rest).map(Generator::value)
            },
        );
    }
}

/// Unlike a list, it is true even when it is empty, and it is not JSON.
#[derive(Debug)]
pub(super) struct Generator(Vec<Value>);

impl Generator {
    fn value(items: Vec<Value>) -> Value {
        Value::from_object(Self(items))
    }
}

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let this = Arc::clone(self);
        Enumerator::Iter(Box::new((0..self.0.len()).map(move |index| this.0[index].clone())))
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

fn default(value: Value, arguments: Arguments) -> Result<Value, Error> {
    let [fallback, replaces_false] = python::bind(&arguments.into_values(), ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || replaces_false.is_some_and(|it| it.is_true()) && !value.is_true();
    Ok(if is_missing { fallback.unwrap_or("".into()) } else { value })
}

fn join_items(state: &State, items: &Value, arguments: Arguments) -> Result<String, Error> {
    let [separator, path] = python::bind(&arguments.into_values(), ["d", "attribute"])?;
    let names = || path.iter().filter_map(Value::as_str).flat_map(|path| path.split('.'));
    let items = items.try_iter()?.map(|item| names().try_fold(item, |item, name| item.get_attr(name)));
    with_text(state, &separator.unwrap_or_default(), |separator| join(state, items, separator))
}

pub(super) fn join(
    state: &State,
    items: impl Iterator<Item = Result<Value, Error>>,
    separator: &str,
) -> Result<String, Error> {
    let mut joined = String::new();
    for (index, item) in items.enumerate() {
        pay_for_items(state, 1)?;
        with_text(state, &item?, |text| {
            pay_for_bytes(state, separator.len() + text.len())?;
            joined.extend([if index > 0 { separator } else { "" }, text]);
            Ok(())
        })?;
    }
    Ok(joined)
}

fn indent(state: &State, text: &str, arguments: Arguments) -> Result<String, Error> {
    let [width, first, blank] = python::bind(&arguments.into_values(), ["width", "first", "blank"])?;
    let [first, blank] = [first, blank].map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let margin = match width.unwrap_or(4.into()) {
        margin if margin.as_str().is_some() => margin.to_string(),
        width => methods::pad(state, "", "ljust", width.try_into()?, ' ')?,
    };
    let ended = format!("{text}\n");
    let lines = methods::lines(&ended, false).enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        Ok([if is_indented { &margin } else { "" }, line].concat().into())
    });
    join(state, lines, "\n")
}

fn truncate(text: &str, arguments: Arguments) -> Result<String, Error> {
    let [length, cuts_words, end, leeway] =
        python::bind(&arguments.into_values(), ["length", "killwords", "end", "leeway"])?;
    let (length, leeway) = (length.map_or(Ok(255), usize::try_from)?, leeway.map_or(Ok(5), usize::try_from)?);
    if text.chars().count() <= length.saturating_add(leeway) {
        return Ok(text.into());
    }
    let end = end.as_ref().and_then(Value::as_str).unwrap_or("...");
    let kept: String = text.chars().take(length.saturating_sub(end.chars().count())).collect();
    let last_space = kept.rfind(' ').filter(|_| !cuts_words.is_some_and(|it| it.is_true()));
    Ok([&kept[..last_space.unwrap_or(kept.len())], end].concat())
}
