//! Finds a template's format by rendering small conversations through it, and parsing back what it wrote.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::cursor::Cursor;
use super::hermes::Hermes;
use super::{
    CallSpelling, ChatFormat, Ending, FORMATS, MarkedText, Markers, Part, ReasoningSyntax, ReplyParser, Start, Toolset,
};
use crate::text::schema::SchemaBudget;
use crate::text::tools::{Function, Tool, ToolChoice};
use crate::text::{ChatTemplate, TemplateOptions};

// No template holds these words itself.
const QUESTION: &str = "ProbeQuestion";
const THOUGHT: &str = "ProbeThought";
const ANSWER: &str = "ProbeAnswer";
const FUNCTION: &str = "probe_function";
/// The most bytes by which a turn with a call may part from the prompt for a turn, before the end of that prompt.
const MAX_HEADER_BYTES: usize = 256;

/// What a chat template teaches a model to write.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::text) struct TemplateFormat {
    pub calls: Option<TemplateCalls>,
    pub reasoning: Option<&'static ReasoningSyntax>,
    /// Whether the template shows earlier reasoning that [`ReasoningSyntax::attach`] has put into a message.
    pub shows_attached_reasoning: bool,
}

/// A format of calls, and how much of it a template writes itself.
#[derive(Clone, Copy, Debug)]
pub(in crate::text) struct TemplateCalls {
    pub format: &'static dyn ChatFormat,
    /// Whether the template tells the model of its tools. Otherwise the format has an instruction.
    pub shows_tools: bool,
    /// The form in which the template takes an earlier call's arguments. If it writes no calls, the format has a spelling.
    pub arguments: Option<ArgumentForm>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::text) enum ArgumentForm {
    Object,
    /// The object's JSON, as a string.
    Text,
}

impl TemplateCalls {
    /// The calls of a template that teaches none.
    pub(in crate::text) const BUILT_IN: Self = Self { format: &Hermes, shows_tools: false, arguments: None };
}

impl ArgumentForm {
    pub(in crate::text) fn of(self, object: Value) -> Value {
        if self == Self::Text { object.to_string().into() } else { object }
    }
}

impl TemplateFormat {
    pub(in crate::text) fn of(template: &ChatTemplate) -> Self {
        let calls = written_calls(template).or_else(|| described_calls(template));
        let mut format = Self { calls, ..Self::default() };
        let prompts = [true, false].map(|think| {
            render(template, None, json!({"enable_thinking": think, "thinking": think})).unwrap_or_default()
        });
        let history = render_history(template, ANSWER);
        // Families that share their markers may differ in the rest, so the family of the calls goes first.
        let of_calls = calls.map(|calls| calls.format.reasoning());
        for syntax in of_calls.into_iter().chain(super::reasoning_syntaxes()) {
            let is_familys = of_calls.is_some_and(|own| own.open == syntax.open);
            let is_marked = |prompt: &String| {
                let closes =
                    if is_familys { prompt.contains(syntax.close) } else { prompt.trim_end().ends_with(syntax.close) };
                closes || prompt.contains(syntax.open)
            };
            let shows_attached_reasoning = shows_attached_reasoning(template, syntax);
            if shows_attached_reasoning
                || prompts.iter().chain([&history]).any(is_marked)
                || drops_earlier_reasoning(template, syntax)
            {
                format = Self { reasoning: Some(syntax), shows_attached_reasoning, ..format };
                break;
            }
        }
        format
    }
}

/// Renders three questions, of which the first got `first_reply`. It is empty if the template refuses them.
fn render_history(template: &ChatTemplate, first_reply: &str) -> String {
    let question = json!({"role": "user", "content": QUESTION});
    let [first, second] = [first_reply, ANSWER].map(|content| json!({"role": "assistant", "content": content}));
    let messages = json!([question, first, question, second, question]);
    template.render(&messages, &TemplateOptions::default()).unwrap_or_default()
}

/// Renders a question, and then the assistant's `reply` or else the prompt for one.
fn render(template: &ChatTemplate, reply: Option<Value>, variables: Value) -> Option<String> {
    render_with_tools(template, reply, variables, None)
}

fn render_with_tools(
    template: &ChatTemplate,
    reply: Option<Value>,
    variables: Value,
    tools: Option<Value>,
) -> Option<String> {
    let mut variables = variables.as_object().cloned().unwrap_or_else(Map::new);
    variables.insert("add_generation_prompt".into(), reply.is_none().into());
    let messages = [json!({"role": "user", "content": QUESTION})].into_iter().chain(reply).collect();
    template.render(&messages, &TemplateOptions { variables, tools }).ok()
}

fn shows_attached_reasoning(template: &ChatTemplate, syntax: &ReasoningSyntax) -> bool {
    let mut reply = json!({"role": "assistant", "content": ANSWER});
    (syntax.attach)(&mut reply, THOUGHT);
    let rendered = render(template, Some(reply), Value::Null).unwrap_or_default();
    rendered.split_once(THOUGHT).is_some_and(|(before, after)| {
        before.trim_end().ends_with(syntax.open) && after.trim_start().starts_with(syntax.close)
    })
}

fn drops_earlier_reasoning(template: &ChatTemplate, syntax: &ReasoningSyntax) -> bool {
    let rendered = render_history(template, &format!("{}{THOUGHT}{}{ANSWER}", syntax.open, syntax.close));
    rendered.matches(ANSWER).count() == 2 && !rendered.contains(THOUGHT)
}

fn probe_functions() -> Option<Vec<Function>> {
    let property = |name| json!({"type": name, "description": "A probe"});
    let properties = json!({"text": property("string"), "count": property("integer")});
    let schema = json!({"type": "object", "properties": properties, "required": ["text", "count"]});
    let tool = Tool::new(FUNCTION, "A probe", schema.to_string());
    Function::offered(&[tool], &ToolChoice::Auto, &mut SchemaBudget::default()).ok()
}

/// The format that the template tells the model to write, when it lists the tools.
fn described_calls(template: &ChatTemplate) -> Option<TemplateCalls> {
    let tools = probe_functions()?.iter().map(Function::to_json).collect();
    let prompt = render_with_tools(template, None, Value::Null, Some(tools)).filter(|it| it.contains(FUNCTION))?;
    let (text, markers) = (MarkedText { bytes: prompt.into(), ..MarkedText::default() }, Markers::default());
    let is_described =
        |it: &CallSpelling| Cursor::new(&text, &markers, true).search(it.begin_description).found.is_ok();
    let format = FORMATS.into_iter().find(|format| format.spelling().is_some_and(is_described))?;
    Some(TemplateCalls { format, shows_tools: true, arguments: None })
}

/// The format that parses a call, as the template renders it, back to itself.
fn written_calls(template: &ChatTemplate) -> Option<TemplateCalls> {
    let functions = probe_functions()?;
    let tools = Some(functions.iter().map(Function::to_json).collect());
    let (prompt, tools) = match render_with_tools(template, None, Value::Null, tools.clone()) {
        Some(prompt) => (prompt, tools),
        None => (render(template, None, Value::Null)?, None),
    };
    let (shows_tools, header) = (tools.is_some(), prompt.rsplit(QUESTION).next()?);

    let arguments = json!({"text": "two words", "count": 7});
    for form in [ArgumentForm::Object, ArgumentForm::Text] {
        let function = json!({"name": FUNCTION, "arguments": form.of(arguments.clone())});
        let call = json!({"id": "probe1234", "type": "function", "function": function});
        let [beside_text, beside_null] = ["".into(), Value::Null].map(|content| {
            let reply = json!({"role": "assistant", "content": content, "tool_calls": [call]});
            render_with_tools(template, Some(reply), Value::Null, tools.clone()).unwrap_or_default()
        });
        for format in FORMATS.into_iter().filter(|format| shows_tools || format.instruction().is_some()) {
            let whole = if format.takes_null_beside_calls() { &beside_null } else { &beside_text };
            // The model's own text starts somewhere in what the two renderings share after the question.
            let turn = whole.rsplit(QUESTION).next()?.as_bytes();
            let shared = header.bytes().zip(turn).take_while(|(left, right)| left == *right).count();
            let tools = Arc::new(Toolset { format, functions: functions.clone() });
            let mut starts = (shared.saturating_sub(MAX_HEADER_BYTES)..=shared).rev();
            if starts.any(|start| starts_with_call(&turn[start..], &tools, &arguments)) {
                return Some(TemplateCalls { format, shows_tools, arguments: Some(form) });
            }
        }
    }
    None
}

/// Whether `turn` is the probe's call, after nothing but empty reasoning.
fn starts_with_call(turn: &[u8], tools: &Arc<Toolset>, arguments: &Value) -> bool {
    const MAX_CALL_BYTES: usize = 4096;
    [Start::MayReason, Start::InReasoning].into_iter().any(|start| {
        let reasoning = Some(tools.format.reasoning());
        let mut parser = ReplyParser::new(Markers::default(), reasoning, start, Some(tools.clone()));
        parser.push(&turn[..turn.len().min(MAX_CALL_BYTES)]);
        parser.end(Ending::Cut);
        let mut parts = std::iter::from_fn(|| parser.next_part());
        match parts.find(|part| !matches!(part, Part::AnswerBegins | Part::CallBegins)) {
            Some(Part::Call(call)) => {
                call.name == FUNCTION
                    && serde_json::from_str(&call.arguments).is_ok_and(|read: Value| read == *arguments)
            }
            _ => false,
        }
    })
}
