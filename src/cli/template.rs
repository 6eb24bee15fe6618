//! `emberline template`, and the flags that steer a chat template in any command.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use clap::Args;
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use serde_json::{Map, Value, json};

use super::bars::Bars;
use super::loading::ModelName;
use super::{Failure, Outcome, input, output, values};
use crate::Error;
use crate::engine::fetch;
use crate::format::locate::Needs;
use crate::text::{ChatTemplate, TemplateOptions, TextModel, effort_variables};

const EXAMPLES: &str = "\
The conversation is {\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}], \"tools\": [...]}, where the tools are optional.
Without -f, piped input is read. The prompt is printed exactly, with no newline added.

Examples:
  emberline template smollm2-135m -f chat.json
  emberline template model.gguf -f chat.json --chat-template-file other.jinja --think off";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    /// A JSON file that holds the conversation, or - for standard input
    #[arg(short, long, value_name = "CHAT.json", value_hint = clap::ValueHint::FilePath)]
    file: Option<input::TextFile>,

    #[command(flatten)]
    template: TemplateFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Chat template")]
pub(super) struct TemplateFlags {
    /// Ask a reasoning model to think first, or not to
    #[arg(long, value_name = "SWITCH")]
    #[arg(value_parser = PossibleValuesParser::new(["on", "off"]).map(|word| word == "on"))]
    think: Option<bool>,

    /// Ask a reasoning model to think this much, such as low, medium or high
    #[arg(long, value_name = "LEVEL", value_parser = NonEmptyStringValueParser::new())]
    reasoning_effort: Option<String>,

    /// Set a variable of the template; may be repeated
    #[arg(long, value_name = "KEY=JSON", value_parser = values::template_variable)]
    template_var: Vec<(String, Value)>,

    /// A Jinja template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,

    /// That file's text. It may be a pipe, so it is read only once, however often a server loads its model.
    #[arg(skip)]
    source: OnceLock<String>,
}

impl TemplateFlags {
    /// The file's template, or else the model's.
    pub(super) fn template(&self, text: &TextModel) -> Outcome<Option<ChatTemplate>> {
        let Some(path) = &self.chat_template_file else { return Ok(text.template.clone()) };
        let source = match self.source.get() {
            Some(source) => source,
            None => input::read_prompt_file(path).map(|source| self.source.get_or_init(|| source))?,
        };
        let template = ChatTemplate::new(source, &text.tokenizer);
        template.map(Some).map_err(|error| Failure::in_file(path, error))
    }

    pub(super) fn variables(&self) -> Map<String, Value> {
        let mut variables = self.reasoning_effort.as_deref().map(effort_variables).unwrap_or_default();
        variables.extend(self.think.map(|think| ("enable_thinking".into(), think.into())));
        variables.extend(self.template_var.iter().cloned());
        variables
    }
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let name = self.model.required()?;
        let missing = || Failure::Usage("there is no conversation: give it with -f CHAT.json, or pipe it in".into());
        let (source, chat) = match &self.file {
            Some(file) => (file.name(), file.read_prompt()?),
            None => (Path::new(input::PIPE), input::read_prompt_pipe()?.ok_or_else(missing)?),
        };
        let (messages, mut options) = parse_chat(&chat).map_err(|reason| Failure::in_file(source, reason))?;
        note_unusual_role(&messages);

        let text = TextModel::open(&fetch(name, Needs::TokenizerOnly, &Bars::default().on_progress())?)?;
        let Some(template) = self.template.template(&text)? else {
            return Err(Failure::Other("the model has no chat template: give one with --chat-template-file".into()));
        };
        let mut flags = self.template.variables();
        template.translate(&mut flags);
        options.variables.extend(flags);
        let prompt = template.render(&messages, &options).map_err(|error| match error {
            Error::InvalidInput(reason) => Failure::in_file(source, reason),
            error => error.into(),
        })?;
        if json { output::print_json(&json!({"prompt": prompt})) } else { output::print(&prompt) }
    }
}

/// Many templates drop a message whose role they do not know, such as `User`, without a word.
fn note_unusual_role(messages: &Value) {
    const USUAL: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
    let mut roles = messages.as_array().into_iter().flatten().filter_map(|message| message["role"].as_str());
    if let Some(role) = roles.find(|role| !USUAL.contains(role)) {
        output::say(format_args!("note: a template may drop the role {role:?}: the usual are {}", USUAL.join(", ")));
    }
}

/// Takes the body of a request to OpenAI's API, or only its list of messages.
fn parse_chat(chat: &str) -> Result<(Value, TemplateOptions), String> {
    let fields = match serde_json::from_str(chat).map_err(|error| format!("this is not JSON: {error}"))? {
        messages @ Value::Array(_) => return Ok((messages, TemplateOptions::default())),
        Value::Object(fields) if fields.contains_key("messages") => fields,
        _ => return Err(r#"there are no messages: write {"messages": [{"role": "user", "content": "Hi"}]}"#.into()),
    };
    let (mut messages, mut options) = (Value::Null, TemplateOptions::default());
    for (key, value) in fields {
        match (key.as_str(), value) {
            ("messages", value) => messages = value,
            (_, Value::Null) => {}
            ("tools", tools) => options.tools = Some(tools),
            ("add_generation_prompt" | "documents", value) => _ = options.variables.insert(key, value),
            ("chat_template_kwargs", Value::Object(variables)) => options.variables.extend(variables),
            ("chat_template_kwargs", _) => return Err(format!("{key:?} must be a JSON object")),
            _ => output::say(format_args!(
                "note: {key:?} is ignored; a template's variables go in \"chat_template_kwargs\""
            )),
        }
    }
    Ok((messages, options))
}
