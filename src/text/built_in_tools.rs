//! Tools and calls that a template leaves out. They are written into the messages' text.

use serde_json::json;

use super::chat_formats::{CallSpelling, TemplateCalls};
use super::message::arguments_object;
use super::template::as_syntax;
use super::tools::Function;
use super::{Message, Role};

/// The same conversation, with whatever its template would leave out of the `functions`, the calls and their results. It
/// is `None` if the template needs no help.
pub(super) fn spell_out(messages: &[Message], functions: &[Function], calls: TemplateCalls) -> Option<Vec<Message>> {
    let instruction = calls.format.instruction().filter(|_| !calls.shows_tools && !functions.is_empty());
    let spelling = calls.format.spelling().filter(|_| calls.arguments.is_none());
    if instruction.is_none() && (spelling.is_none() || messages.iter().all(|message| message.tool_calls.is_empty())) {
        return None;
    }
    let mut spelt = spelling.map_or_else(|| messages.to_vec(), |spelling| with_calls_as_text(messages, spelling));
    if let Some(instruction) = instruction
        && !spelt.is_empty()
    {
        if spelt[0].role != Role::System {
            spelt.insert(0, Message::system(""));
        }
        append(&mut spelt[0], "\n\n", &describe(functions, instruction));
    }
    Some(spelt)
}

fn describe(functions: &[Function], instruction: &str) -> String {
    let described: Vec<_> = functions.iter().map(|function| function.to_json()["function"].to_string()).collect();
    format!(
        "# Tools\n\nYou can call the functions that are listed here:\n<tools>\n{}\n</tools>\n\n\
         When one of them would help, call it yourself and wait for its result. {}",
        described.join("\n"),
        as_syntax(instruction)
    )
}

fn with_calls_as_text(messages: &[Message], spelling: &CallSpelling) -> Vec<Message> {
    let mut spelt: Vec<Message> = Vec::new();
    let mut follows_result = false;
    for message in messages {
        let result_tags = spelling.around_result.filter(|_| message.role == Role::Tool);
        let message = match result_tags {
            Some([open, close]) => Message::user([&as_syntax(open)[..], &message.content, &as_syntax(close)].concat()),
            None => calls_as_text(message, spelling),
        };
        match spelt.last_mut() {
            // Many templates insist that the user and the assistant take turns.
            Some(last) if follows_result && message.role == Role::User => append(last, "\n", &message.content),
            _ => spelt.push(message),
        }
        follows_result = result_tags.is_some();
    }
    spelt
}

fn calls_as_text(message: &Message, spelling: &CallSpelling) -> Message {
    let mut message = message.clone();
    let mut objects = Vec::new();
    for call in std::mem::take(&mut message.tool_calls) {
        let (name, arguments) = (json!(call.name), arguments_object(&call.arguments));
        objects.push(format!(r#"{{"name": {name}, "arguments": {arguments}}}"#));
    }
    if !objects.is_empty() {
        let [open, between, close] = spelling.around_calls.map(as_syntax);
        append(&mut message, "\n", &[open, objects.join(&between), close].concat());
    }
    message
}

fn append(message: &mut Message, separator: &str, text: &str) {
    if !message.content.is_empty() {
        message.content += separator;
    }
    message.content += text;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::schema::SchemaBudget;
    use crate::text::{Tool, ToolCall, ToolChoice};

    #[test]
    fn tools_calls_and_results_become_text_in_turns_that_alternate() {
        let tools = [Tool::new("light", "Turns on a light", r#"{"type": "object"}"#)];
        let functions = Function::offered(&tools, &ToolChoice::Auto, &mut SchemaBudget::default()).unwrap();
        let tool_calls = vec![ToolCall::new("a", "light", r#"{"room": 1}"#), ToolCall::new("b", "light", "")];
        let messages = [
            Message::system("Be brief."),
            Message::user("Lights!"),
            Message { tool_calls, ..Message::assistant("At once.") },
            Message::tool("a", "on"),
            Message::tool("b", "broken"),
            Message::user("Well?"),
        ];
        let spell = |messages, functions| spell_out(messages, functions, TemplateCalls::BUILT_IN);
        let spelt = spell(&messages, &functions).unwrap();
        assert!(spelt[0].content.starts_with("Be brief.\n\n") && spelt[0].content.contains("Turns on a light"));
        let calls = "At once.\n<tool_call>\n{\"name\": \"light\", \"arguments\": {\"room\":1}}\n</tool_call>\n\
                     <tool_call>\n{\"name\": \"light\", \"arguments\": {}}\n</tool_call>";
        let results = "<tool_response>\non\n</tool_response>\n<tool_response>\nbroken\n</tool_response>\nWell?";
        let [calls, results] = [calls, results].map(as_syntax);
        assert_eq!(spelt[1..], [Message::user("Lights!"), Message::assistant(calls), Message::user(results)]);
        let alone = &spell(&messages[1..2], &functions).unwrap()[0];
        assert_eq!((alone.role, alone.content.starts_with("# Tools")), (Role::System, true));
        assert_eq!(spell(&messages[1..2], &[]), None);
    }
}
