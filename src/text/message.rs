//! One turn of a conversation.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Map, Value, json};

use super::tools::ID_LENGTH;
use super::{CallFormat, ToolCall};
use crate::{Error, Result};

/// Who wrote a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// Instructions that frame the conversation.
    System,
    /// The person talking to the model.
    User,
    /// The model.
    Assistant,
    /// A tool, with the result of a call.
    Tool,
}

impl Role {
    /// The name by which chat templates know the role.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

/// One turn of a conversation.
///
/// ```
/// use emberline::{Message, Role};
///
/// let messages = [Message::system("Answer in one line."), Message::user("Why is the sky blue?")];
/// assert_eq!(messages[1].role, Role::User);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// What they wrote. A control token spelt out here, such as `<|im_end|>`, reaches the model as plain text.
    pub content: String,
    /// What the model thought before it wrote this. The template decides whether the model sees it again.
    pub reasoning: Option<String>,
    /// The calls that the model made in this turn.
    pub tool_calls: Vec<ToolCall>,
    /// The call that this is the result of.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// Instructions that frame the conversation. Most models want them first, and some accept none.
    pub fn system(text: impl Into<String>) -> Self {
        Self::new(Role::System, text.into())
    }

    /// What the user says.
    pub fn user(text: impl Into<String>) -> Self {
        Self::new(Role::User, text.into())
    }

    /// An earlier reply of the model.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self::new(Role::Assistant, text.into())
    }

    /// The result of a call. It follows the assistant's message that holds the call.
    pub fn tool(call_id: impl Into<String>, result: impl Into<String>) -> Self {
        Self { tool_call_id: Some(call_id.into()), ..Self::new(Role::Tool, result.into()) }
    }

    fn new(role: Role, content: String) -> Self {
        Self { role, content, reasoning: None, tool_calls: Vec::new(), tool_call_id: None }
    }

    /// As templates expect it. They test whether a key is there, so an empty one is left out.
    pub(super) fn to_json(&self, format: Option<CallFormat>) -> Result<Value> {
        let id = |id: &str| if format == Some(CallFormat::Listed) { short_id(id) } else { id.into() };
        let call = |ToolCall { id: call_id, name, arguments }: &ToolCall| {
            let text = if arguments.trim().is_empty() { "{}" } else { arguments };
            let arguments: Map<_, _> = serde_json::from_str(text).map_err(|error| {
                Error::InvalidInput(format!("the arguments of a call of {name:?} are not a JSON object: {error}"))
            })?;
            Ok(json!({"id": id(call_id), "type": "function", "function": {"name": name, "arguments": arguments}}))
        };
        let mut message = json!({"role": self.role.name(), "content": self.content});
        if let Some(reasoning) = &self.reasoning {
            message["reasoning_content"] = reasoning.as_str().into();
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] = self.tool_calls.iter().map(call).collect::<Result<_>>()?;
        }
        if let Some(call_id) = &self.tool_call_id {
            message["tool_call_id"] = id(call_id).into();
        }
        Ok(message)
    }
}

/// A conversation may hold ids that another server made.
fn short_id(id: &str) -> String {
    if id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.into();
    }
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    format!("{:016x}", hasher.finish())[..ID_LENGTH].into()
}
