//! Chat templates: a conversation in, the prompt's tokens out.

mod dialect;
mod limits;
mod mask;
mod tojson;

use std::error::Error as _;
use std::thread;

use minijinja::value::Serde;
use minijinja::{ErrorKind, Template};
use serde_json::{Map, Value, json};

use self::limits::{FUEL, MAX_PROMPT_BYTES, STACK_BYTES};
use self::mask::Mask;
use super::{Message, Tokenizer};
use crate::{Error, Result};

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
        template.with_compiled(|_| Ok(()))?;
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

    /// The prompt's text. `messages` are in OpenAI's form.
    #[cfg(test)]
    fn render(&self, messages: &Value, options: &TemplateOptions) -> Result<String> {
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

        self.with_compiled(|template| {
            let mut render = |tools: &Value| {
                context.insert("tools".into(), tools.clone());
                template.render(Serde(&context))
            };
            let prompt = render(if has_tools { tools } else { &Value::Null }).map_err(explain)?;
            let fault = if prompt.is_empty() {
                "it makes an empty prompt: use another template, or a raw prompt".into()
            } else if prompt.len() > MAX_PROMPT_BYTES {
                format!("the prompt is over {} MiB: shorten it, or use another template", MAX_PROMPT_BYTES >> 20)
            } else if has_tools && render(&Value::Null).is_ok_and(|without_tools| without_tools == prompt) {
                "it has no place for tools: leave them out, or use another template".into()
            } else {
                return Ok(prompt);
            };
            Err(Error::Template(fault))
        })
    }

    /// Compiles the template and runs `task`, on a thread with `STACK_BYTES`.
    fn with_compiled<T: Send>(&self, task: impl FnOnce(&Template) -> Result<T> + Send) -> Result<T> {
        limits::check_source(&self.source)?;
        let run = || {
            let mut jinja = dialect::environment().map_err(explain)?;
            jinja.set_fuel(Some(FUEL));
            task(&jinja.template_from_str(&self.source).map_err(explain)?)
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run);
            let thread = thread.map_err(|error| Error::Template(format!("cannot start a thread for it: {error}")))?;
            thread
                .join()
                .unwrap_or_else(|_| Err(Error::Template("it crashed: use another template, or a raw prompt".into())))
        })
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

#[cfg(test)]
mod tests;
