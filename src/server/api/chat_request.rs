//! The messages and the tools of a request for a chat completion. The other APIs share some of the pieces.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::request::MAX_TOP_LOGPROBS;
use super::unsupported::refuse_unless_empty;
use crate::server::failure::{Failure, Outcome};
use crate::server::fields::{Field, replace_lone_surrogates};
use crate::text::effort_variables;
use crate::{Message, ReplyOptions, Role, Tool, ToolCall, ToolChoice};

/// Fills in what `options` has for a chat.
pub(super) fn parse(body: &Field, options: &mut ReplyOptions) -> Outcome<Vec<Message>> {
    options.tools = body.get("tools").items()?.map(tool).collect::<Outcome<_>>()?;
    options.tool_choice = tool_choice(&body.get("tool_choice"), &mut options.tools)?;
    options.extras.single_call = body.get("parallel_tool_calls").boolean()? == Some(false);
    options.logprobs = logprobs(body)?;
    set_template_variables(body, options)?;

    let messages = messages(&body.get("messages"))?;
    options.continue_final_message = continues_final_message(body)?;
    Ok(messages)
}

fn continues_final_message(body: &Field) -> Outcome<bool> {
    let field = body.get("continue_final_message");
    // llama.cpp also takes the name of the part to continue.
    let mut continues = if *field.value == "content" { Some(true) } else { field.boolean()? };
    // Clients of Mistral and DeepSeek say `prefix` in the message itself, and those of Moonshot `partial`.
    if let (None, Some(last)) = (continues, body.get("messages").items()?.last()) {
        continues = last.get_any(&["prefix", "partial"]).boolean()?;
    }
    let continues = continues.unwrap_or(false);
    let new_turn = body.get("add_generation_prompt");
    match new_turn.boolean()? {
        Some(true) if continues => Err(new_turn.wrong("this cannot be true when the final message is continued")),
        Some(false) if !continues => Err(new_turn.wrong("false is supported only with continue_final_message")),
        _ => Ok(continues),
    }
}

fn logprobs(body: &Field) -> Outcome<Option<usize>> {
    let field = body.get("top_logprobs");
    let top = field.count(0, MAX_TOP_LOGPROBS)?.unwrap_or(0);
    match body.get("logprobs").boolean()? {
        Some(true) => Ok(Some(top)),
        _ if top > 0 => Err(field.wrong("this needs logprobs to be true")),
        _ => Ok(None),
    }
}

pub(super) fn set_effort(effort: &Field, options: &mut ReplyOptions) -> Outcome<()> {
    if let Some(effort) = effort.string()? {
        options.template_variables.extend(effort_variables(effort));
    }
    Ok(())
}

pub(super) fn set_template_variables(body: &Field, options: &mut ReplyOptions) -> Outcome<()> {
    set_effort(&body.get("reasoning_effort"), options)?;
    let variables = &mut options.template_variables;
    if let Some(thinks) = body.get("enable_thinking").boolean()? {
        variables.insert("enable_thinking".into(), thinks.into());
    }
    if let Value::Object(given) = body.get("chat_template_kwargs").object()?.value {
        variables.extend(given.clone());
    }
    Ok(())
}

/// The `function` of a tool or of a call.
fn function_of<'a>(tool: &Field<'a>) -> Outcome<Field<'a>> {
    let kind = tool.clone().object()?.get("type");
    if kind.string()?.is_some_and(|kind| kind != "function") {
        return Err(kind.wrong(r#"only "function" is supported"#));
    }
    let function = tool.get("function").object()?;
    if function.is_given() { Ok(function) } else { Err(function.missing()) }
}

fn tool(tool: Field) -> Outcome<Tool> {
    function(&function_of(&tool)?, "parameters")
}

/// A tool from an object with a `name`, and with its schema under `schema_key`.
pub(super) fn function(function: &Field, schema_key: &str) -> Outcome<Tool> {
    let parameters = match function.get(schema_key).object()?.value {
        Value::Null => json!({"type": "object", "properties": {}}).to_string(),
        schema => schema.to_string(),
    };
    Ok(Tool {
        name: function.get("name").required_string()?.into(),
        description: function.get("description").string()?.unwrap_or_default().into(),
        parameters,
        strict: function.get("strict").boolean()?.unwrap_or(false),
    })
}

/// Takes those that the choice does not allow out of `tools`.
pub(super) fn tool_choice(choice: &Field, tools: &mut Vec<Tool>) -> Outcome<ToolChoice> {
    match choice.value.as_str().or(choice.value["type"].as_str()) {
        _ if !choice.is_given() => Ok(ToolChoice::Auto),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        // Mistral's clients say "any".
        Some("required" | "any") => Ok(ToolChoice::Required),
        Some("allowed_tools") => allowed_tools(choice, tools),
        Some("function") | None if choice.value.is_object() => Ok(ToolChoice::Named(chosen_name(choice)?)),
        _ => {
            Err(choice.wrong(r#"give "auto", "none", "required", or an object of type "function" or "allowed_tools""#))
        }
    }
}

/// Chat completions nest a choice's members under its type, and clients of the Responses API do not.
fn members_of<'a>(choice: &Field<'a>, kind: &str) -> Outcome<Field<'a>> {
    if choice.get(kind).is_given() { choice.get(kind).object() } else { choice.clone().object() }
}

fn chosen_name(choice: &Field) -> Outcome<String> {
    let function = members_of(choice, "function")?;
    Ok(full_name(function.get("namespace").string()?, function.get("name").required_string()?))
}

/// What the model calls a tool by.
pub(super) fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

fn allowed_tools(choice: &Field, tools: &mut Vec<Tool>) -> Outcome<ToolChoice> {
    let members = members_of(choice, "allowed_tools")?;
    let list = members.get("tools");
    if !list.is_given() {
        return Err(list.missing());
    }
    let offered: HashSet<_> = tools.iter().map(|tool| tool.name.as_str()).collect();
    let mut allowed = HashSet::new();
    for tool in list.items()? {
        let name = chosen_name(&tool)?;
        if !offered.contains(name.as_str()) {
            return Err(tool.wrong(format_args!("{name:?} is not among the tools")));
        }
        allowed.insert(name);
    }
    tools.retain(|tool| allowed.contains(&tool.name));
    let mode = members.get("mode");
    match mode.string()? {
        Some("auto") | None => Ok(ToolChoice::Auto),
        Some("required") => Ok(ToolChoice::Required),
        Some(_) => Err(mode.wrong(r#"give "auto" or "required""#)),
    }
}

/// The `messages` of an `object` in a file, read as those of a request are. The error names the field.
pub(crate) fn read_messages(object: &Value) -> Result<Vec<Message>, String> {
    messages(&Field::root(object).get("messages")).map_err(Failure::into_message)
}

fn messages(list: &Field) -> Outcome<Vec<Message>> {
    if !list.is_given() {
        return Err(list.missing());
    }
    let mut messages = Vec::new();
    for sent in list.items()? {
        push_message(&mut messages, message(&sent.object()?)?);
    }
    Ok(messages)
}

/// Joins the system messages at the start, since many templates take only one.
pub(super) fn push_message(messages: &mut Vec<Message>, message: Message) {
    match &mut messages[..] {
        [first] if first.role == Role::System && message.role == Role::System => {
            first.content.extend(["\n\n", &message.content]);
        }
        _ => messages.push(message),
    }
}

fn message(sent: &Field) -> Outcome<Message> {
    let (role, content) = (sent.get("role"), sent.get("content"));
    match role.required_string()? {
        "system" | "developer" => Ok(Message::system(text_of(&content)?)),
        "user" => Ok(Message::user(text_of(&content)?)),
        "assistant" => assistant_message(sent),
        "tool" => {
            // Some clients pass on whatever the function returned.
            let result = match content.value {
                Value::Null => String::new(),
                Value::String(_) | Value::Array(_) => text_of(&content)?,
                other => other.to_string(),
            };
            Ok(Message::tool(sent.get("tool_call_id").string()?.unwrap_or_default(), result))
        }
        _ => Err(role.wrong(r#"give "system", "developer", "user", "assistant" or "tool""#)),
    }
}

fn assistant_message(sent: &Field) -> Outcome<Message> {
    refuse_unless_empty(&sent.get("function_call"))?;
    refuse_unless_empty(&sent.get("audio"))?;
    let content = sent.get_any(&["content", "refusal"]);
    let (mut texts, mut thoughts) = (Vec::new(), Vec::new());
    if content.value.is_array() {
        for part in content.items()? {
            match part.value["type"].as_str() {
                Some("thinking" | "reasoning") => {
                    thoughts.push(text_of(&part.get_any(&["thinking", "reasoning", "text"]))?);
                }
                // Only the server that wrote it can read it.
                Some("redacted_thinking") => {}
                _ => texts.push(text_of_part(&part)?.to_owned()),
            }
        }
    } else if content.is_given() {
        texts.push(text_of(&content)?);
    }
    let reasoning = match sent.get_any(&["reasoning_content", "reasoning", "thinking"]).string()? {
        Some(reasoning) if !reasoning.is_empty() || thoughts.is_empty() => Some(reasoning.to_owned()),
        _ => (!thoughts.is_empty()).then(|| thoughts.join("\n")),
    };
    let tool_calls = sent.get("tool_calls").items()?.map(call).collect::<Outcome<_>>()?;
    Ok(Message { reasoning, tool_calls, ..Message::assistant(texts.join("\n")) })
}

pub(super) fn text_of(content: &Field) -> Outcome<String> {
    match content.value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) => {
            Ok(content.items()?.map(|part| text_of_part(&part)).collect::<Outcome<Vec<_>>>()?.join("\n"))
        }
        _ => Err(content.wrong("give a string, or a list of parts")),
    }
}

fn text_of_part<'a>(part: &Field<'a>) -> Outcome<&'a str> {
    if let Some(text) = part.value.as_str() {
        return Ok(text);
    }
    match part.value["type"].as_str() {
        Some("text" | "input_text" | "output_text") => part.get("text").required_string(),
        Some("refusal") => part.get("refusal").required_string(),
        _ => Err(part.wrong(
            r#"the model reads no images, audio or files, only parts of the form {"type": "text", "text": "..."}"#,
        )),
    }
}

fn call(call: Field) -> Outcome<ToolCall> {
    let function = function_of(&call)?;
    call_of(call.get("id").string()?.unwrap_or_default(), &function, "arguments")
}

/// A call from an object with a `name`, and with its arguments under `arguments_key`.
pub(super) fn call_of(id: &str, function: &Field, arguments_key: &str) -> Outcome<ToolCall> {
    let arguments = match function.get(arguments_key).value {
        Value::Null => String::new(),
        Value::String(json) => replace_lone_surrogates(json.clone()),
        object => object.to_string(),
    };
    Ok(ToolCall::new(id, function.get("name").required_string()?, arguments))
}

/// The `separator` stands only between texts that are not empty.
pub(super) fn append(text: &mut String, separator: &str, more: &str) {
    if !text.is_empty() && !more.is_empty() {
        *text += separator;
    }
    *text += more;
}
