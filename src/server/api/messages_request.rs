//! The conversation and the tools of a request to Anthropic's Messages API.

use serde_json::Value;

use super::chat_request::{append, call_of, function, push_message, set_template_variables};
use super::request::response_format;
use super::unsupported::refuse_unless_empty;
use crate::server::failure::Outcome;
use crate::server::fields::Field;
use crate::{Message, ReplyOptions, Role, Tool, ToolChoice};

/// Fills in what `options` has for a chat.
pub(super) fn parse(body: &Field, options: &mut ReplyOptions) -> Outcome<Vec<Message>> {
    refuse_unless_empty(&body.get("mcp_servers"))?;
    refuse_unless_empty(&body.get("container"))?;
    options.tools = body.get("tools").items()?.map(tool).collect::<Outcome<_>>()?;
    let choice = body.get("tool_choice").object()?;
    options.tool_choice = tool_choice(&choice)?;
    options.extras.single_call = choice.get("disable_parallel_tool_use").boolean()? == Some(true);
    let output = body.get("output_config").object()?;
    let format = if output.get("format").is_given() { output.get("format") } else { body.get("output_format") };
    if let Some(schema) = response_format(&format.object()?)? {
        options.json_schema = Some(schema.to_string());
    }
    set_thinking(body, options)?;
    set_template_variables(body, options)?;

    let (system, list, mut messages) = (body.get("system"), body.get("messages"), Vec::new());
    if !list.is_given() {
        return Err(list.missing());
    }
    messages.extend(Some(text_of(&system)?).filter(|text| !text.is_empty()).map(Message::system));
    for sent in list.items()? {
        let (role, content) = (sent.clone().object()?.get("role"), sent.get("content"));
        match role.required_string()? {
            _ if !content.is_given() => return Err(content.missing()),
            "system" => push_message(&mut messages, Message::system(text_of(&content)?)),
            "user" => add_user_turn(&content, &mut messages)?,
            "assistant" => add_turn(&mut messages, assistant_message(&content)?),
            _ => return Err(role.wrong(r#"give "user" or "assistant""#)),
        }
    }
    messages.pop_if(|last| *last == Message::assistant(""));
    options.continue_final_message = messages.last().is_some_and(|last| last.role == Role::Assistant);
    Ok(messages)
}

/// In this API a model thinks only if it is asked to, by the request or by the server's flags.
fn set_thinking(body: &Field, options: &mut ReplyOptions) -> Outcome<()> {
    let (variables, kind) = (&mut options.template_variables, body.get("thinking").object()?.get("type"));
    let thinks = match kind.string()? {
        None => variables.get("enable_thinking").cloned().unwrap_or(false.into()),
        Some("disabled") => false.into(),
        Some("enabled" | "adaptive" | "between_tools") => true.into(),
        Some(_) => return Err(kind.wrong(r#"give "enabled", "adaptive" or "disabled""#)),
    };
    variables.insert("enable_thinking".into(), thinks);
    if let Some(effort) = body.get("output_config").get("effort").string()? {
        variables.insert("reasoning_effort".into(), effort.into());
    }
    Ok(())
}

fn tool(tool: Field) -> Outcome<Tool> {
    let kind = tool.clone().object()?.get("type");
    match kind.string()? {
        None | Some("custom") => {
            let mut function = function(&tool, "input_schema")?;
            for example in tool.get("input_examples").items()? {
                append(&mut function.description, "\n", &format!("An example of its input: {}", example.value));
            }
            Ok(function)
        }
        Some(other) => Err(kind.wrong(format_args!(
            "this server has no tool of the type {other:?}: give only tools with an input_schema, which the client runs"
        ))),
    }
}

fn tool_choice(choice: &Field) -> Outcome<ToolChoice> {
    if !choice.is_given() {
        return Ok(ToolChoice::Auto);
    }
    let kind = choice.get("type");
    match kind.required_string()? {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "any" => Ok(ToolChoice::Required),
        "tool" => Ok(ToolChoice::Named(choice.get("name").required_string()?.into())),
        _ => Err(kind.wrong(r#"give "auto", "any", "tool" or "none""#)),
    }
}

/// In this API, messages of one role that follow each other are one turn.
fn add_turn(messages: &mut Vec<Message>, message: Message) {
    match messages.last_mut().filter(|last| last.role == message.role) {
        Some(last) => {
            append(&mut last.content, "\n", &message.content);
            if let Some(reasoning) = &message.reasoning {
                append(last.reasoning.get_or_insert_default(), "\n", reasoning);
            }
            last.tool_calls.extend(message.tool_calls);
        }
        None => messages.push(message),
    }
}

/// The results of calls are messages of their own, and come before the user's text.
fn add_user_turn(content: &Field, messages: &mut Vec<Message>) -> Outcome<()> {
    if !content.value.is_array() {
        add_turn(messages, Message::user(text_of(content)?));
        return Ok(());
    }
    let (mut texts, mut has_results) = (Vec::new(), false);
    for block in content.items()? {
        if block.value["type"] == "tool_result" {
            let prefix = if block.get("is_error").boolean()? == Some(true) { "Error: " } else { "" };
            let result = format!("{prefix}{}", text_of(&block.get("content"))?);
            messages.push(Message::tool(block.get("tool_use_id").required_string()?, result));
            has_results = true;
        } else {
            texts.push(text_of_block(&block)?);
        }
    }
    if !texts.is_empty() || !has_results {
        add_turn(messages, Message::user(texts.join("\n")));
    }
    Ok(())
}

fn assistant_message(content: &Field) -> Outcome<Message> {
    if !content.value.is_array() {
        return Ok(Message::assistant(text_of(content)?));
    }
    let (mut texts, mut thoughts, mut tool_calls) = (Vec::new(), Vec::new(), Vec::new());
    for block in content.items()? {
        match block.value["type"].as_str() {
            Some("thinking") => thoughts.push(block.get("thinking").required_string()?),
            // Only the server that wrote it can read it.
            Some("redacted_thinking") => {}
            Some("tool_use") => tool_calls.push(call_of(block.get("id").required_string()?, &block, "input")?),
            _ => texts.push(text_of_block(&block)?),
        }
    }
    let reasoning = (!thoughts.is_empty()).then(|| thoughts.join("\n"));
    Ok(Message { reasoning, tool_calls, ..Message::assistant(texts.join("\n")) })
}

fn text_of(content: &Field) -> Outcome<String> {
    match content.value {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) => {
            Ok(content.items()?.map(|block| text_of_block(&block)).collect::<Outcome<Vec<_>>>()?.join("\n"))
        }
        _ => Err(content.wrong("give a string, or a list of blocks")),
    }
}

fn text_of_block(block: &Field) -> Outcome<String> {
    match block.value["type"].as_str() {
        Some("text") => Ok(block.get("text").required_string()?.into()),
        Some("document") if block.value["source"]["type"] == "text" => {
            refuse_unless_empty(&block.get("citations").get("enabled"))?;
            let mut text = String::new();
            for part in [block.get("title"), block.get("context"), block.get("source").get("data")] {
                append(&mut text, "\n", part.string()?.unwrap_or_default());
            }
            Ok(text)
        }
        _ => {
            Err(block
                .wrong(r#"the model reads no images or files, only blocks such as {"type": "text", "text": "..."}"#))
        }
    }
}
