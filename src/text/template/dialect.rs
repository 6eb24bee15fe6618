//! Makes minijinja speak the Jinja of `transformers`.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Tuple, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_unknown_method_callback(python_method);
    environment.add_filter("tojson", super::tojson::tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    Ok(environment)
}

/// Rewrites what minijinja would read differently: line ends, which Jinja turns into `\n`, and `{% generation %}`,
/// which only marks text for training.
pub(super) fn translate(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let translate_tag = |rest: &str| {
        let tag = rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation" | "endgeneration") => rest.replacen("generation", "with", 1),
            _ => rest.to_owned(),
        }
    };
    source.split("{%").map(translate_tag).collect::<Vec<_>>().join("{%")
}

/// Marks an error as the template's own refusal of a conversation.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Refusal(String);

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(Refusal(message.to_string())))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, format!("strftime_now: {error}")))
}

/// Adds to `pycompat` the string methods that it lacks.
fn python_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let affix = || from_args::<(&str,)>(arguments).map(|(affix,)| affix);
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    Ok(match (value.as_str(), method) {
        (Some(text), "removeprefix") => text.strip_prefix(affix()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(affix()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let separator = affix()?;
            triple(text.split_once(separator).map_or([text, "", ""], |(head, tail)| [head, separator, tail]))
        }
        (Some(text), "rpartition") => {
            let separator = affix()?;
            triple(text.rsplit_once(separator).map_or(["", "", text], |(head, tail)| [head, separator, tail]))
        }
        (Some(text), "rsplit") => {
            let (separator, cuts): (&str, Option<i64>) = from_args(arguments)?;
            let cuts = cuts.and_then(|cuts| usize::try_from(cuts).ok()).unwrap_or(usize::MAX);
            let parts: Vec<&str> = text.rsplitn(cuts.saturating_add(1), separator).collect();
            parts.into_iter().rev().map(Value::from).collect()
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)?,
    })
}
