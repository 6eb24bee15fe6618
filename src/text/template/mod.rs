//! Chat templates: a conversation in, the prompt's tokens out.

mod dialect;
mod filters;
mod fold;
mod hooks;
mod limits;
mod mask;
mod methods;
mod program;
mod python;
mod rewrite;
mod tags;
mod tojson;

use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value, json};

use self::fold::{Fold, Tracer};
use self::mask::Mask;
pub(super) use self::mask::as_syntax;
use self::program::{Fault, Program};
use super::Tokenizer;
use super::chat_formats::TemplateFormat;
use crate::{Error, Result};

/// What steers a template, beside the messages.
#[derive(Clone, Debug, Default)]
pub(crate) struct TemplateOptions {
    /// Extra variables, such as `enable_thinking`. They may also replace `add_generation_prompt`, which is true.
    pub variables: Map<String, Value>,
    /// A list of function descriptions, in OpenAI's form.
    pub tools: Option<Value>,
}

/// The variables that ask for this much reasoning. `none` turns it off.
pub(crate) fn effort_variables(effort: &str) -> Map<String, Value> {
    Map::from_iter([("enable_thinking".into(), (effort != "none").into()), ("reasoning_effort".into(), effort.into())])
}

/// A Jinja template, rendered as `transformers` renders it.
#[derive(Clone, Debug)]
pub(crate) struct ChatTemplate {
    source: String,
    /// Some models keep a second template for conversations with tools.
    source_for_tools: Option<String>,
    /// `bos_token` and the like.
    token_variables: Map<String, Value>,
    programs: Arc<Programs>,
    format: OnceLock<TemplateFormat>,
}

/// Each source is compiled when it is first used, and once for all the clones of a template.
#[derive(Debug, Default)]
struct Programs {
    default: OnceLock<Result<Program, Fault>>,
    for_tools: OnceLock<Result<Program, Fault>>,
}

impl ChatTemplate {
    /// Fails if `source` is malformed.
    pub(crate) fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let template = Self::unchecked(source, None, tokenizer);
        template.program(false)?;
        Ok(template)
    }

    /// Takes a model's own template without compiling it, since its faults must not stop those who do not use it.
    pub(super) fn unchecked(source: &str, source_for_tools: Option<&str>, tokenizer: &Tokenizer) -> Self {
        let token_variables = tokenizer.roles().iter().map(|(role, text)| (format!("{role}_token"), json!(text)));
        Self {
            source: source.into(),
            source_for_tools: source_for_tools.map(Into::into),
            token_variables: token_variables.collect(),
            programs: Arc::default(),
            format: OnceLock::new(),
        }
    }

    /// What the template teaches a model to write.
    pub(super) fn format(&self) -> &TemplateFormat {
        self.format.get_or_init(|| TemplateFormat::of(self))
    }

    pub(crate) fn teaches_calls(&self) -> bool {
        self.format().calls.is_some()
    }

    pub(crate) fn marks_reasoning(&self) -> bool {
        self.format().reasoning.is_some()
    }

    /// Puts `enable_thinking` and `reasoning_effort` into the variables and the words that this template knows.
    pub(crate) fn translate(&self, variables: &mut Map<String, Value>) {
        if !variables.is_empty()
            && let Some(reasoning) = self.format().reasoning
        {
            (reasoning.translate)(variables);
        }
    }

    /// The tokens of the prompt that [`render`](Self::render) gives. Only the template's own control tokens become
    /// tokens: those spelt out in a message, a tool or a document stay text.
    pub(crate) fn encode_json(
        &self,
        tokenizer: &Tokenizer,
        messages: &Value,
        options: &TemplateOptions,
    ) -> Result<Vec<u32>> {
        let (prompt, literal) = self.render_masked(tokenizer, messages, options)?;
        tokenizer.encode_prompt(&prompt, &literal)
    }

    /// The prompt that [`render`](Self::render) gives, and the sorted byte offsets that [`Tokenizer::encode_prompt`]
    /// takes: one inside each token that is spelt out in a message, a tool or a document, and [must stay text](mask).
    pub(crate) fn render_masked(
        &self,
        tokenizer: &Tokenizer,
        messages: &Value,
        options: &TemplateOptions,
    ) -> Result<(String, Vec<usize>)> {
        let mut context = self.context(messages, options)?;
        let mask = Mask::new(&context, tokenizer, [&self.source].into_iter().chain(&self.source_for_tools));
        for name in ["tools", "documents"] {
            context[name] = mask.apply(&context[name]);
        }
        // Folding joins texts, so the messages are masked after it.
        let marked = self.fit(context, |messages| mask.apply_to_messages(&messages))?;
        Ok(mask.remove(&marked))
    }

    /// The text that asks the model for its next turn. `messages` are a list of objects with a `role`, which reach the
    /// template as they are, with any tool calls and parts of content. They are [folded](fold) only if the template
    /// refuses them, or drops a system message.
    pub(crate) fn render(&self, messages: &Value, options: &TemplateOptions) -> Result<String> {
        self.fit(self.context(messages, options)?, |messages| messages)
    }

    fn program(&self, has_tools: bool) -> Result<&Program, Fault> {
        let (program, source) = match &self.source_for_tools {
            Some(source) if has_tools => (&self.programs.for_tools, source),
            _ => (&self.programs.default, &self.source),
        };
        program.get_or_init(|| Program::compile(source)).as_ref().map_err(Fault::clone)
    }

    /// An object with every variable of the template.
    fn context(&self, messages: &Value, options: &TemplateOptions) -> Result<Value> {
        let tools = options.tools.clone().unwrap_or_default();
        check_conversation(messages, &tools).map_err(Error::InvalidInput)?;
        if let Some(name) = ["messages", "tools"].into_iter().find(|&name| options.variables.contains_key(name)) {
            return Err(Error::InvalidInput(format!("{name:?} cannot be set as a template variable")));
        }
        let mut context = self.token_variables.clone();
        context.extend([("add_generation_prompt".into(), true.into()), ("documents".into(), Value::Null)]);
        context.extend(options.variables.clone());
        context.extend([("messages".into(), messages.clone()), ("tools".into(), tools)]);
        Ok(context.into())
    }

    /// Renders the conversation with the least folding under which the template takes all of it. The messages pass
    /// through `prepare` on their way to the template.
    fn fit(&self, mut context: Value, prepare: impl Fn(Value) -> Value) -> Result<String> {
        let program = self.program(!context["tools"].is_null())?;
        let fuel = limits::fuel(context.to_string().len(), context["messages"].as_array().map_or(0, Vec::len));
        let messages = context["messages"].take();
        let tracer = Tracer::new(&messages);
        // No input holds it, and filters leave digits alone.
        let filler = format!("{:020}", rand::random::<u64>());
        let mut tried = Vec::new();
        let mut fallback = Err(Fault::empty_prompt());
        for fold in Fold::IN_ORDER {
            let folded = fold.apply(&messages, &filler);
            if tried.contains(&folded) {
                continue;
            }
            context["messages"] = prepare(folded.clone());
            tried.push(folded);
            let outcome = render_with_tools(program, &mut context, fuel).map(|prompt| prompt.replace(&filler, ""));
            match (&outcome, &tracer) {
                (Ok(_), Some(tracer)) => {
                    context["messages"] = fold.apply(tracer.messages(), &filler);
                    if !program.render(&context, fuel).is_ok_and(|prompt| tracer.is_lost_in(&prompt)) {
                        return Ok(outcome?);
                    }
                }
                (Ok(_), None) | (Err(Fault::Limit(_)), _) => return Ok(outcome?),
                (Err(Fault::Other(_)), _) => {}
            }
            // The first prompt is the nearest to what was asked. The last fault is the one that folding cannot mend.
            if fallback.is_err() {
                fallback = outcome;
            }
        }
        Ok(fallback?)
    }
}

/// Fails if the prompt is the same without the tools.
fn render_with_tools(program: &Program, context: &mut Value, fuel: u64) -> Result<String, Fault> {
    let prompt = program.render(context, fuel)?;
    if prompt.is_empty() {
        return Err(Fault::empty_prompt());
    }
    if context["tools"].as_array().is_some_and(|tools| !tools.is_empty()) {
        let tools = context["tools"].take();
        let without_tools = program.render(context, fuel);
        context["tools"] = tools;
        if without_tools.is_ok_and(|without_tools| without_tools == prompt) {
            return Err(Fault::Other("it has no place for tools: leave them out, or use another template".into()));
        }
    }
    Ok(prompt)
}

fn check_conversation(messages: &Value, tools: &Value) -> Result<(), String> {
    let messages = messages.as_array().ok_or("the messages must be a JSON list")?;
    if messages.is_empty() {
        return Err("the conversation is empty: give at least one message".into());
    }
    if let Some(index) = messages.iter().position(|message| !message["role"].is_string()) {
        return Err(format!(r#"message {} has no role: write it as {{"role": "user", "content": "..."}}"#, index + 1));
    }
    match tools {
        Value::Null => Ok(()),
        Value::Array(tools) if tools.iter().all(Value::is_object) => Ok(()),
        _ => Err("the tools must be a JSON list of objects".into()),
    }
}

#[cfg(test)]
mod tests;
