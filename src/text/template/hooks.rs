//! What a [rewritten](super::rewrite) template calls in place of minijinja's operators.

use std::cmp::Ordering;
use std::sync::{Arc, LazyLock};
use std::{fmt, ptr};

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::{DynObject, Kwargs, Object, ObjectRepr, Rest, Tuple, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

use super::filters::Generator;
use super::limits::{NAMESPACE_FUEL, check_value, pay_for_bytes, pay_for_format, pay_for_items};
use super::python::{self, invalid};

#[derive(Clone, Copy, Debug)]
pub(super) enum Hook {
    Add,
    Text,
    Percent,
    Checked,
    Iterable,
    Attribute,
    Item,
    /// Not a function, but the attribute by which `set` reaches into a namespace.
    Fields,
}

impl Hook {
    /// One that no template can know, and so none can use or replace.
    pub(super) fn name(self) -> String {
        static SECRET: LazyLock<u64> = LazyLock::new(rand::random);
        format!("_{:x}{}", *SECRET, self as u8)
    }
}

pub(super) fn install(environment: &mut Environment) {
    environment.add_function(Hook::Add.name(), add);
    environment.add_function(Hook::Text.name(), python::text);
    environment.add_function(Hook::Percent.name(), percent);
    environment.add_function(Hook::Checked.name(), checked);
    environment.add_function("dict", |state: &State, base: Option<Value>, named: Kwargs| {
        checked(state, minijinja::functions::dict(base, named)?)
    });
    environment.add_function(Hook::Iterable.name(), |value: Value| match value.is_none() {
        true => Err(invalid("none cannot be looped over")),
        false => Ok(value),
    });
    environment.add_function(Hook::Attribute.name(), |value: &Value| items_member(value, false));
    environment.add_function(Hook::Item.name(), |value: &Value| items_member(value, true));
    let key = Value::from(Hook::Fields.name());
    environment.add_function("namespace", move |state: &State, fields: Option<ValueOrKwargs>| {
        state.consume_fuel(NAMESPACE_FUEL)?;
        Ok(Value::from_object(Namespace { key: key.clone(), fields: minijinja::functions::namespace(fields)? }))
    });
}

pub(super) fn checked(state: &State, value: Value) -> Result<Value, Error> {
    check_value(state, &value)?;
    // A slice is a view, and a view of a view takes ever longer to walk.
    let is_view = value.kind() == ValueKind::Iterable && value.downcast_object_ref::<Generator>().is_none();
    Ok(if is_view { value.try_iter()?.collect() } else { value })
}

/// `items` is a key in JSON schemas and a method of Python's maps. A dot finds the method first, and brackets fall back
/// on it. Published templates depend on both.
fn items_member(value: &Value, prefers_key: bool) -> Result<Value, Error> {
    let member = value.get_attr("items")?;
    let is_method = value.kind() == ValueKind::Map && (member.is_undefined() || !prefers_key);
    Ok(if is_method { Value::from_object(Method) } else { member })
}

#[derive(Debug)]
struct Method;

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

pub(super) fn is_namespace(value: &Value) -> bool {
    value.downcast_object_ref::<Namespace>().is_some()
}

/// The only value that can hold itself. minijinja's is a map, so printing or comparing it would never end; this one,
/// like Jinja's, cannot be walked.
#[derive(Debug)]
struct Namespace {
    /// The attribute that gives `fields`.
    key: Value,
    fields: Value,
}

impl Object for Namespace {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        if *key == self.key { Some(self.fields.clone()) } else { self.fields.as_object()?.get_value(key) }
    }

    fn custom_cmp(self: &Arc<Self>, other: &DynObject) -> Option<Ordering> {
        Some(Arc::as_ptr(self).cmp(&ptr::from_ref(other.downcast_ref::<Self>()?)))
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<Namespace>")
    }
}

fn add(state: &State, operands: Rest<Value>) -> Result<Value, Error> {
    let is_like = |value: &Value, kind| match value.kind() {
        ValueKind::Bool => kind == ValueKind::Number,
        ValueKind::Iterable => kind == ValueKind::Seq,
        own => kind == own,
    };
    let all_are = |kind| operands.iter().all(|operand| is_like(operand, kind));
    if all_are(ValueKind::String) {
        add_strings(state, &operands)
    } else if all_are(ValueKind::Number) {
        operands.iter().try_fold(Value::from(0), |sum, next| add_numbers(&sum, next))
    } else if all_are(ValueKind::Seq) {
        add_lists(state, &operands)
    } else {
        let mut kinds: Vec<_> = operands.iter().map(|operand| operand.kind().to_string()).collect();
        kinds.dedup();
        Err(invalid(format!("cannot add {}", kinds.join(" + "))))
    }
}

/// A string that is marked `safe` has the others escaped for HTML, even though output is not.
fn add_strings(state: &State, operands: &[Value]) -> Result<Value, Error> {
    let is_safe = operands.iter().any(Value::is_safe);
    let parts = || operands.iter().filter_map(|operand| Some((operand.as_str()?, operand.is_safe())));
    let bytes = parts().map(|(text, _)| text.len()).sum();
    pay_for_bytes(state, bytes)?;
    let mut sum = String::with_capacity(bytes);
    for (text, is_escaped) in parts() {
        if is_safe && !is_escaped { sum += &python::escape(state, text)? } else { sum += text }
    }
    Ok(if is_safe { Value::from_safe_string(sum) } else { sum.into() })
}

fn add_numbers(left: &Value, right: &Value) -> Result<Value, Error> {
    let number =
        |value: &Value| if value.kind() == ValueKind::Bool { i64::from(value.is_true()).into() } else { value.clone() };
    let (left, right): (Value, Value) = (number(left), number(right));
    if !(left.is_integer() && right.is_integer()) {
        return Ok((f64::try_from(left)? + f64::try_from(right)?).into());
    }
    let sum = i128::try_from(left)?.checked_add(right.try_into()?).ok_or_else(|| invalid("a sum is too large"))?;
    Ok(i64::try_from(sum).map_or(sum.into(), Value::from))
}

fn add_lists(state: &State, operands: &[Value]) -> Result<Value, Error> {
    let mut items = Vec::new();
    for item in operands.iter().map(Value::try_iter).collect::<Result<Vec<_>, _>>()?.into_iter().flatten() {
        pay_for_items(state, 1)?;
        items.push(item);
    }
    let sum = if operands.iter().all(Value::is_tuple) { Tuple::from(items).into() } else { items.into() };
    checked(state, sum)
}

fn percent(state: &State, pattern: &str, values: Value) -> Result<String, Error> {
    let values = if values.is_tuple() { values.try_iter()?.collect() } else { vec![values] };
    pay_for_format(state, pattern, &values)?;
    format(FormatStyle::Printf, pattern, &values)
}
