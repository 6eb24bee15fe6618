//! Chat templates: a conversation in, the prompt's tokens out.

mod dialect;
mod mask;
mod tojson;

use std::error::Error as _;

use minijinja::ErrorKind;
use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use self::mask::Mask;
use super::{Message, Tokenizer};
use crate::{Error, Result};

/// One unit of minijinja's fuel buys an instruction, or about this many bytes of strings and output.
const BYTES_PER_FUEL: u64 = 64;

/// Bounds a render's time, and its memory to about 256 MiB.
const FUEL: u64 = 4_000_000;

/// Millions of tokens, so past any context.
const MAX_PROMPT_BYTES: usize = 16 << 20;

/// What steers a template, beside the messages.
#[derive(Clone, Debug, Default)]
pub(crate) struct TemplateOptions {
    /// Extra variables, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// A list of function descriptions, in OpenAI's form.
    pub tools: Option<Value>,
}

/// A Jinja template, rendered as `transformers` renders it.
#[derive(Clone, Debug)]
pub(crate) struct ChatTemplate {
    source: String,
    /// `bos_token` and the like.
    token_variables: Map<String, Value>,
}

impl ChatTemplate {
    /// Fails if `source` is malformed.
    pub(crate) fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let template = Self::unchecked(source, tokenizer);
        dialect::environment()
            .and_then(|jinja| jinja.template_from_str(&template.source).map(drop))
            .map_err(explain)?;
        Ok(template)
    }

    /// For a model's own template, whose faults must not stop those who do not use it.
    pub(super) fn unchecked(source: &str, tokenizer: &Tokenizer) -> Self {
        let token_variables = tokenizer.roles().iter().map(|(role, text)| (format!("{role}_token"), json!(text)));
        Self { source: dialect::translate(source), token_variables: token_variables.collect() }
    }

    /// The tokens that ask the model for its next turn. Only the template's own control tokens become tokens: those
    /// spelt out in a message or a tool stay text.
    pub(crate) fn encode(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &TemplateOptions,
    ) -> Result<Vec<u32>> {
        if messages.is_empty() {
            return Err(Error::InvalidInput("the conversation is empty: give at least one message".into()));
        }
        let messages = messages.iter().map(|message| json!({"role": message.role.name(), "content": message.content}));
        let (messages, tools) = (messages.collect::<Value>(), options.tools.as_ref().unwrap_or(&Value::Null));
        let mask = Mask::new(&(&messages, tools));
        let marked = self.fill(&mask.apply(tokenizer, &messages), &mask.apply(tokenizer, tools), &options.variables)?;
        let (prompt, literal) = mask.remove(&marked);
        tokenizer.encode_prompt(&prompt, &literal)
    }

    /// The prompt's text, for people to read. `messages` are in OpenAI's form.
    pub(crate) fn render(&self, messages: &Value, options: &TemplateOptions) -> Result<String> {
        self.fill(messages, options.tools.as_ref().unwrap_or(&Value::Null), &options.variables)
    }

    fn fill(&self, messages: &Value, tools: &Value, variables: &Map<String, Value>) -> Result<String> {
        let has_tools = match tools {
            Value::Null => false,
            Value::Array(tools) => !tools.is_empty(),
            _ => return Err(Error::InvalidInput("the tools must be a JSON list".into())),
        };
        if let Some(name) = ["messages", "tools"].into_iter().find(|&name| variables.contains_key(name)) {
            return Err(Error::InvalidInput(format!("{name:?} cannot be set as a template variable")));
        }
        let mut context = self.token_variables.clone();
        context.extend([("add_generation_prompt".into(), true.into()), ("documents".into(), Value::Null)]);
        context.extend(variables.clone());
        context.insert("messages".into(), messages.clone());

        let mut jinja = dialect::environment().map_err(explain)?;
        jinja.set_fuel(Some(FUEL));
        let template = jinja.template_from_str(&self.source).map_err(explain)?;
        let mut render = |tools: &Value| {
            context.insert("tools".into(), tools.clone());
            template.render(Serde(&context))
        };
        let prompt = render(if has_tools { tools } else { &Value::Null }).map_err(explain)?;
        if prompt.len() > MAX_PROMPT_BYTES {
            let limit = MAX_PROMPT_BYTES >> 20;
            return Err(Error::Template(format!(
                "the prompt is over {limit} MiB: shorten it, or use another template"
            )));
        }
        if has_tools && render(&Value::Null).is_ok_and(|without_tools| without_tools == prompt) {
            return Err(Error::Template("it has no place for tools: leave them out, or use another template".into()));
        }
        Ok(prompt)
    }
}

fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref::<dialect::Refusal>()) {
        return Error::Template(format!("it refuses this conversation: {refusal}"));
    }
    let fault = match (error.kind(), error.detail()) {
        (ErrorKind::OutOfFuel, _) => "it runs too long or writes too much".into(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    let place = error.line().map(|line| format!(" (line {line})")).unwrap_or_default();
    Error::Template(format!("{fault}{place}: use another template, or a raw prompt"))
}
