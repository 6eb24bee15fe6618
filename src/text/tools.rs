//! The functions that an application offers a model, and the model's calls of them.

use std::collections::HashSet;

use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Value, json};

use super::schema::{Parameters, Rigour, Schema, SchemaBudget};
use crate::{Error, Result};

/// The letters and digits in a call's id. Mistral's templates accept no other number.
pub(super) const ID_LENGTH: usize = 9;

/// A function that the model may ask the application to call.
///
/// ```
/// let parameters = r#"{"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}"#;
/// let mut options = emberline::ReplyOptions::default();
/// options.tools.push(emberline::Tool::new("get_weather", "The weather in a city now", parameters));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Tool {
    /// What the model calls it by.
    pub name: String,
    /// What it does, for the model to read.
    pub description: String,
    /// The JSON Schema of an object that holds its arguments, as JSON text.
    pub parameters: String,
    /// Refuses a schema that cannot be enforced whole. Otherwise the keywords that cannot be enforced are skipped.
    /// Default: `false`.
    #[serde(default)]
    pub strict: bool,
}

impl Tool {
    /// Describes a function. `parameters` is a JSON Schema, as JSON text.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: impl Into<String>) -> Self {
        Self { name: name.into(), description: description.into(), parameters: parameters.into(), strict: false }
    }
}

/// Whether the model must call a [`Tool`].
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model chooses between text and calls.
    #[default]
    Auto,
    /// The model is shown no tools.
    None,
    /// The model can write nothing but calls.
    Required,
    /// The model can write nothing but one call of this tool.
    Named(String),
}

/// The model's request to run a [`Tool`].
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ToolCall {
    /// What [`Message::tool`](crate::Message::tool) answers it by.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// An object, as JSON text. In a reply it fits the tool's schema, but for the keywords that were skipped.
    pub arguments: String,
}

impl ToolCall {
    /// Rebuilds a call of an earlier conversation.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    pub(super) fn with_fresh_id(name: String, arguments: String) -> Self {
        Self { id: Alphanumeric.sample_string(&mut rand::rng(), ID_LENGTH), name, arguments }
    }
}

/// A [`Tool`] that has been checked.
#[derive(Clone, Debug)]
pub(super) struct Function {
    pub name: String,
    description: String,
    /// The schema as the application gave it, which the model is shown.
    declared: Value,
    /// The schema as it is enforced.
    pub schema: Schema,
    pub parameters: Parameters,
}

impl Function {
    /// Those of `tools` that the model is shown.
    pub(super) fn offered(tools: &[Tool], choice: &ToolChoice, budget: &mut SchemaBudget) -> Result<Vec<Self>> {
        let refuse = |fault| Err(Error::InvalidInput(fault));
        let mut names = HashSet::new();
        if let Some(tool) = tools.iter().find(|tool| !names.insert(&tool.name)) {
            return refuse(format!("two tools are named {:?}: rename one", tool.name));
        }
        match choice {
            ToolChoice::None => Ok(Vec::new()),
            ToolChoice::Required if tools.is_empty() => {
                refuse("a tool call is required, but there are no tools".into())
            }
            ToolChoice::Named(name) if tools.iter().all(|tool| tool.name != *name) => {
                refuse(format!("the chosen tool {name:?} is not among the tools"))
            }
            _ => tools.iter().map(|tool| Self::new(tool, budget)).collect(),
        }
    }

    fn new(Tool { name, description, parameters, strict }: &Tool, budget: &mut SchemaBudget) -> Result<Self> {
        let refuse = |fault: &str| Error::InvalidInput(format!("the tool {name:?} {fault}"));
        if name.is_empty() || !name.chars().all(is_name_character) {
            return Err(refuse("needs a name of letters, digits and any of _-.:/"));
        }
        let declared: Value = serde_json::from_str(parameters)
            .map_err(|error| refuse(&format!("has parameters that are not JSON: {error}")))?;
        if !declared.is_object() || declared.get("type").is_some_and(|kind| kind != "object") {
            return Err(refuse(r#"needs the schema of an object for its parameters, such as {"type": "object"}"#));
        }
        let rigour = if *strict { Rigour::Strict } else { Rigour::Lenient };
        let schema = Schema::new(&declared, rigour, budget).map_err(|error| in_tool(name, &error))?;
        let parameters = Parameters::of(&schema);
        Ok(Self { name: name.clone(), description: description.clone(), declared, schema, parameters })
    }

    /// After `functions` have failed to compile, keeps only the outline of each schema that is not strict. A strict one
    /// that is at fault is an error.
    pub(super) fn outline_what_fails(functions: &mut [Self]) -> Result<()> {
        for function in functions {
            if function.schema.rigour != Rigour::Strict {
                function.schema = Schema::new(&function.declared, Rigour::Outline, &mut SchemaBudget::default())?;
                function.parameters = Parameters::of(&function.schema);
            } else if let Some(fault) = function.schema.find_fault() {
                return Err(in_tool(&function.name, &fault));
            }
        }
        Ok(())
    }

    /// Whether a call that has no arguments fits the schema.
    pub(super) fn may_go_without_arguments(&self) -> bool {
        self.parameters.is_exact && self.parameters.named.iter().all(|parameter| !parameter.is_required)
    }

    /// The function as templates expect it.
    pub(super) fn to_json(&self) -> Value {
        let Self { name, description, declared, .. } = self;
        json!({"type": "function", "function": {"name": name, "description": description, "parameters": declared}})
    }
}

/// Templates write a function's name between quotes or angle brackets, with no escapes.
pub(super) fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}

fn in_tool(name: &str, error: &Error) -> Error {
    Error::InvalidInput(format!("in the tool {name:?}, {error}"))
}
