//! The messages and the tools of a request for a chat completion.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Server;
use super::failure::{Failure, Outcome};
use super::request::{check_length, fields, refuse_unless_default, top_logprobs};
use crate::engine::Prompt;
use crate::text::THINK_END;
use crate::{Message, ReplyOptions, Role, Tool, ToolCall, ToolChoice};

#[derive(Deserialize)]
struct Chat {
    messages: Vec<SentMessage>,
    tools: Option<Vec<SentTool>>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    reasoning_effort: Option<String>,
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message with a role and content")]
struct SentMessage {
    role: SentRole,
    content: Option<Value>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<SentCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum SentRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
struct SentCall {
    #[serde(default)]
    id: String,
    function: CalledFunction,
}

#[derive(Deserialize)]
struct CalledFunction {
    name: String,
    arguments: Option<Value>,
}

#[derive(Deserialize)]
struct SentTool {
    function: SentFunction,
}

#[derive(Deserialize)]
struct SentFunction {
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
}

/// Fills in what `options` has for a chat.
pub(super) fn read(server: &Server, body: &Value, options: &mut ReplyOptions) -> Outcome<Prompt> {
    let unsupported = [
        ("functions", json!([])),
        ("function_call", json!("none")),
        ("modalities", json!(["text"])),
        ("audio", json!({})),
    ];
    refuse_unless_default(body, &unsupported)?;
    let chat: Chat = fields(body)?;
    options.tools = chat.tools.into_iter().flatten().map(SentTool::into_tool).collect();
    options.tool_choice = chat.tool_choice.as_ref().map_or(Ok(ToolChoice::Auto), tool_choice)?;
    options.extras.single_call = chat.parallel_tool_calls == Some(false);

    let top = top_logprobs("top_logprobs", chat.top_logprobs.unwrap_or(0))?;
    options.extras.logprobs = (chat.logprobs == Some(true)).then_some(top);
    if top > 0 && options.extras.logprobs.is_none() {
        return Err(Failure::in_field("top_logprobs", "this needs logprobs to be true"));
    }
    if let Some(effort) = chat.reasoning_effort {
        let think = ("enable_thinking".into(), (effort != "none").into());
        options.extras.variables.extend([think, ("reasoning_effort".into(), effort.into())]);
    }
    options.extras.variables.extend(chat.chat_template_kwargs.unwrap_or_default());

    let mut messages: Vec<Message> = Vec::new();
    for (index, sent) in chat.messages.into_iter().enumerate() {
        let message = sent.into_message(index)?;
        match &mut messages[..] {
            // Many templates take only one.
            [first] if first.role == Role::System && message.role == Role::System => {
                first.content.extend(["\n\n", &message.content]);
            }
            _ => messages.push(message),
        }
    }
    // A template may leave out the reasoning of earlier replies.
    let kept = messages.iter().map(|message| match message.role {
        Role::Assistant => message.content.rsplit(THINK_END).next().unwrap_or_default(),
        _ => &message.content,
    });
    check_length(server, messages.iter().map(|message| message.content.len()).sum(), &kept.collect::<Vec<_>>())?;
    Ok(Prompt::chat(server.model.text(), &messages, options)?)
}

fn tool_choice(choice: &Value) -> Outcome<ToolChoice> {
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
        _ => {
            let forms = r#"give "auto", "none", "required" or {"type": "function", "function": {"name": "..."}}"#;
            Err(Failure::in_field("tool_choice", forms))
        }
    }
}

impl SentTool {
    fn into_tool(self) -> Tool {
        let SentFunction { name, description, parameters, strict } = self.function;
        let parameters = parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}})).to_string();
        Tool { name, description: description.unwrap_or_default(), parameters, strict: strict.unwrap_or(false) }
    }
}

impl SentMessage {
    fn into_message(self, index: usize) -> Outcome<Message> {
        let wrong = |fault: &str| Failure::in_field(format!("messages[{index}].content"), fault);
        let content = match (self.content, &self.role) {
            (Some(Value::String(text)), _) => text,
            (Some(Value::Array(parts)), _) => {
                let texts: Option<Vec<_>> = parts.iter().map(text_of_part).collect();
                texts
                    .ok_or_else(|| wrong(r#"the model reads only parts of the form {"type": "text", "text": "..."}"#))?
                    .join("\n")
            }
            (None, SentRole::Assistant) => String::new(),
            _ => return Err(wrong("give a string, or a list of parts")),
        };
        Ok(match self.role {
            SentRole::System | SentRole::Developer => Message::system(content),
            SentRole::User => Message::user(content),
            SentRole::Tool => Message::tool(self.tool_call_id.unwrap_or_default(), content),
            SentRole::Assistant => Message {
                reasoning: self.reasoning_content.or(self.reasoning),
                tool_calls: self.tool_calls.into_iter().flatten().map(SentCall::into_call).collect(),
                ..Message::assistant(content)
            },
        })
    }
}

fn text_of_part(part: &Value) -> Option<&str> {
    let kind = part["type"].as_str().filter(|kind| ["text", "refusal"].contains(kind))?;
    part[kind].as_str()
}

impl SentCall {
    fn into_call(self) -> ToolCall {
        let arguments = match self.function.arguments {
            Some(Value::String(text)) => text,
            Some(object) => object.to_string(),
            None => String::new(),
        };
        ToolCall::new(self.id, self.function.name, arguments)
    }
}
