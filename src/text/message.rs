//! One turn of a conversation.

use serde_json::{Value, json};

use super::chat_formats::{ArgumentForm, THINK_TAGS, TemplateCalls};
use super::{ChatTemplate, ToolCall};

/// Who wrote a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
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
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// What they wrote. A control token spelt out here, such as `<|im_end|>`, reaches the model as plain text.
    pub content: String,
    /// What the model thought before it wrote this. The template decides whether the model sees it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// The calls that the model made in this turn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    /// The call that this is the result of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
}

impl Message {
    /// Instructions that frame the conversation. Where the template has no place for them, they join the user's turn.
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

    /// The message as templates expect it. They test whether a key is there, so an empty one is left out.
    pub(super) fn to_json(&self, template: &ChatTemplate) -> Value {
        let calls = template.format().calls.unwrap_or(TemplateCalls::BUILT_IN);
        let id = |id: &str| calls.format.call_id(id);
        let mut message = json!({"role": self.role.name(), "content": self.content});
        if !self.tool_calls.is_empty() {
            let call = |call: &ToolCall| {
                let arguments = calls.arguments.unwrap_or(ArgumentForm::Object).of(arguments_object(&call.arguments));
                let function = json!({"name": call.name, "arguments": arguments});
                json!({"id": id(&call.id), "type": "function", "function": function})
            };
            message["tool_calls"] = self.tool_calls.iter().map(call).collect();
            if self.content.is_empty() && calls.format.takes_null_beside_calls() {
                message["content"] = Value::Null;
            }
        }
        if let Some(reasoning) = &self.reasoning {
            let format = template.format();
            let syntax = format.reasoning.filter(|_| format.shows_attached_reasoning).unwrap_or(&THINK_TAGS);
            (syntax.attach)(&mut message, reasoning);
        }
        if let Some(call_id) = &self.tool_call_id {
            message["tool_call_id"] = id(call_id).into();
        }
        message
    }
}

/// An earlier call's arguments as the object that templates need. A conversation may hold a call that was cut short,
/// and must still go on. The model is then shown the text, so that it can see what went wrong.
pub(super) fn arguments_object(text: &str) -> Value {
    let value = match serde_json::from_str(text) {
        // Some clients quote the object once too often.
        Ok(Value::String(inner)) => serde_json::from_str(&inner),
        value => value,
    };
    match value {
        Ok(object @ Value::Object(_)) => object,
        Ok(Value::Null) => json!({}),
        _ if text.trim().is_empty() => json!({}),
        _ => json!({"malformed_arguments": text}),
    }
}
