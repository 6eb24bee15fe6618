//! Reasoning, calls, stops and prefill, from a model that recites a script.

use emberline::{Error, Event, FinishReason, Message, Model, ReplyOptions, Sampling, Session, Tool, ToolCall};

use crate::gpu::has_lavapipe;
use crate::reciter::{FIRST_BYTE, reciter};
use crate::support::{DENSE, emberline};

const TOOLS_TEMPLATE: &str = include_str!("../../examples/tools.jinja");
const MISTRAL_TEMPLATE: &str = "{{ tools | tojson }}{% for message in messages %}{{ message.content }}\
    {% for call in message.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]\
    {{ call.function.arguments | tojson }}{% endfor %}{% endfor %}";
const CALL: &str = "<tool_call>·\n{\"name\": \"light\", \"arguments\": {\"room\": \"hall\"}}\n·</tool_call>";

#[derive(Debug, Default, PartialEq)]
struct Written {
    reasoning: String,
    text: String,
    /// Each as its name and then its arguments.
    calls: Vec<String>,
    finish: String,
}

fn written(reasoning: &str, text: &str, calls: &[&str], finish: FinishReason) -> Written {
    let calls = calls.iter().map(|&call| call.into()).collect();
    Written { reasoning: reasoning.into(), text: text.into(), calls, finish: finish.to_string() }
}

fn options() -> ReplyOptions {
    let mut options = ReplyOptions::default();
    options.sampling = Some(Sampling::greedy());
    options.max_tokens = Some(100);
    options
}

fn with_tool() -> ReplyOptions {
    let mut options = options();
    let room = r#"{"properties": {"room": {"enum": ["hall", "attic"]}}, "required": ["room"]}"#;
    options.tools.push(Tool::new("light", "Turns on a room's light", room));
    options
}

/// The template of the example, for a model that may reason.
pub fn reasoning_template() -> String {
    format!("{TOOLS_TEMPLATE}{{% if enable_thinking is false %}}<think></think>{{% endif %}}")
}

fn chat(session: &mut Session, messages: &[Message], options: &ReplyOptions) -> Result<Written, Error> {
    let mut written = Written::default();
    for event in session.chat(messages, options)? {
        match event? {
            Event::Reasoning(text) => written.reasoning += &text,
            Event::Text(text) => written.text += &text,
            Event::ToolCall(call) => written.calls.push(call.name + &call.arguments),
            Event::Done { reason, .. } => written.finish = reason.to_string(),
            _ => {}
        }
    }
    Ok(written)
}

fn on_cpu(file: &tempfile::NamedTempFile) -> Session {
    Model::builder(file.path()).device("cpu").threads(1).load().unwrap().session().unwrap()
}

fn reply(script: &str, template: &str, options: &ReplyOptions) -> Written {
    let file = reciter(script, template);
    chat(&mut on_cpu(&file), &[Message::user("Hi")], options).unwrap()
}

#[test]
fn a_call_ends_a_turn_whose_reasoning_is_open_unless_it_is_closed_later() {
    let (script, template) = (format!("<think>·\nDo it.\n·{CALL}"), reasoning_template());
    let call = r#"light{"room": "hall"}"#;
    assert_eq!(reply(&script, &template, &with_tool()), written("Do it.", "", &[call], FinishReason::ToolCalls));
    let closed = reply(&format!("{script}·</think>·No."), &template, &with_tool());
    assert_eq!((&closed.text[..], closed.calls.len()), ("No.", 0));
}

#[test]
fn a_marker_counts_only_as_its_token_even_behind_a_stop_string() {
    let (script, mut options) = ("<think>·It is spelt </·think·> here.·</think>·Yes", options());
    let expected = written("It is spelt </think> here.", "Yes", &[], FinishReason::Stop);
    assert_eq!(reply(script, &reasoning_template(), &options), expected);
    for held_back in [".</think>Yes!", "k>Y!"] {
        options.stop = vec![held_back.into()];
        assert_eq!(reply(script, &reasoning_template(), &options), expected);
    }
}

#[test]
fn mistrals_control_tokens_mark_reasoning_and_calls() {
    let script = "[THINK]·Dark.·[/THINK]·Sure.·[TOOL_CALLS]·light·[CALL_ID]·a1b2c3d4e·[ARGS]·{\"room\": \"hall\"}";
    let expected = written("Dark.", "Sure.", &[r#"light{"room": "hall"}"#], FinishReason::ToolCalls);
    assert_eq!(reply(script, MISTRAL_TEMPLATE, &with_tool()), expected);
}

#[test]
fn a_call_that_begins_badly_is_steered_to_its_schema_on_any_device() {
    let mut options = with_tool();
    options.tools[0].name = "f".into();
    let mended = written("", "Sure.", &[r#"f{"room":"attic"}"#], FinishReason::ToolCalls);
    for script in ["Sure.·<tool_call>·\n{{\"name\": ·}}", "Sure.·<tool_call>·\n{·{\"name\"", "Sure.·\n<tool_call>{{"]
    {
        let file = reciter(script, TOOLS_TEMPLATE);
        for device in ["cpu"].into_iter().chain(has_lavapipe().then_some("llvmpipe")) {
            let mut session = Model::builder(file.path()).device(device).threads(1).load().unwrap().session().unwrap();
            assert_eq!(chat(&mut session, &[Message::user("Hi")], &options).unwrap(), mended, "{script:?} on {device}");
        }
    }
}

#[test]
fn any_control_token_can_be_a_stop_and_the_end_of_a_file_always_is() {
    let mut options = options();
    let stopped = written("", "return 1", &[], FinishReason::Stop);
    assert_eq!(reply("return 1·<|file_sep|>·other.py", TOOLS_TEMPLATE, &options), stopped);
    let script = "return 1·<|next|>·other.py";
    assert_eq!(reply(script, TOOLS_TEMPLATE, &options).text, "return 1other.py");
    for stop in ["<|next|>", "<|next|>other"] {
        options.stop = vec![stop.into()];
        assert_eq!(reply(script, TOOLS_TEMPLATE, &options), stopped);
    }
    options.stop = vec!["next".into()];
    assert_eq!(reply(script, TOOLS_TEMPLATE, &options).text, "return 1other.py");
}

#[test]
fn a_final_message_is_continued_from_its_end() {
    let continued = |script: &str, prefill: &str, mut options: ReplyOptions| {
        options.continue_final_message = true;
        let file = reciter(script, &reasoning_template());
        let mut session = on_cpu(&file);
        let written = chat(&mut session, &[Message::user("Hi"), Message::assistant(prefill)], &options)?;
        Ok::<_, Error>((written, session.tokens().to_vec()))
    };
    let (list, tokens) = continued(" Pear", "1. Mango\n2.", options()).unwrap();
    assert_eq!(list, written("", " Pear", &[], FinishReason::Stop));
    let prompt_end = b"Mango\n2.".map(|byte| u32::from(byte) + FIRST_BYTE);
    assert!(tokens[..tokens.len() - 2].ends_with(&prompt_end), "{tokens:?}");

    let thought = continued("so.·</think>·Yes", "<think>\nHm,\n", options()).unwrap().0;
    assert_eq!(thought, written("so.", "Yes", &[], FinishReason::Stop));
    let call = continued("\"hall\"}}", r#"<tool_call>{"name": "light", "arguments": {"room": "#, with_tool());
    assert_eq!(call.unwrap().0.calls, [r#"light{"room": "hall"}"#]);

    let mut in_json = options();
    in_json.json_schema = Some(r#"{"enum": [[1, 2], [3, 4]]}"#.into());
    assert_eq!(continued("no", "[3,", in_json.clone()).unwrap().0.text, "4]");
    assert!(matches!(continued("no", "[5,", in_json), Err(Error::InvalidInput(_))));
}

#[test]
fn only_an_assistants_text_can_be_continued_and_any_earlier_arguments_are_accepted() {
    let file = reciter("Yes", TOOLS_TEMPLATE);
    let (mut session, mut options) = (on_cpu(&file), with_tool());
    for arguments in ["null", "", "[1]", r#"{"room": "ha"#] {
        let mut turn = Message::assistant("");
        turn.tool_calls.push(ToolCall::new("a", "light", arguments));
        let messages = [Message::user("Hi"), turn, Message::tool("a", "Failed")];
        assert_eq!(chat(&mut session, &messages, &options).unwrap().text, "Yes");
    }
    options.continue_final_message = true;
    assert!(matches!(chat(&mut session, &[Message::user("Hi")], &options), Err(Error::InvalidInput(_))));
}

#[test]
fn a_prompts_tokens_do_not_depend_on_what_was_written_before() {
    let model = Model::builder(DENSE).device("cpu").threads(1).chat_template(TOOLS_TEMPLATE).load().unwrap();
    let (mut session, mut first) = (model.session().unwrap(), options());
    // A schema has the model spell its words in other tokens than the tokenizer would.
    first.json_schema = Some(r#"{"const": "the number of apples that there were"}"#.into());
    let answer = chat(&mut session, &[Message::user("Hi")], &first).unwrap().text;
    let (messages, mut second) = ([Message::user("Hi"), Message::assistant(answer), Message::user("Why?")], options());
    second.max_tokens = Some(4);
    let mut fresh = model.session().unwrap();
    for session in [&mut session, &mut fresh] {
        chat(session, &messages, &second).unwrap();
    }
    assert_eq!(session.tokens(), fresh.tokens());
}

/// gpt-oss's channels. Asked `effort?`, it refuses with the effort that it was given.
pub const HARMONY_TEMPLATE: &str = "{% if messages[0].content == 'effort?' %}\
    {{ raise_exception('the effort is ' ~ reasoning_effort) }}{% endif %}\
    {{ tools | tojson }}{% for message in messages %}<|start|>{{ message.role }}\
    {% if message.thinking %}<|channel|>analysis<|message|>{{ message.thinking }}<|end|><|start|>assistant{% endif %}\
    {% for call in message.tool_calls %} to=functions.{{ call.function.name }}<|channel|>commentary json<|message|>\
    {{ call.function.arguments | tojson }}{% else %}<|message|>{{ message.content }}{% endfor %}<|end|>{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistant{% endif %}";
pub const HARMONY_SCRIPT: &str = "<|channel|>·analysis·<|message|>·Dark.·<|end|>·<|start|>·assistant·\
    <|channel|>·final·<|message|>·At once.·<|return|>";

#[test]
fn gpt_oss_reasons_on_its_own_channel_with_the_effort_that_is_asked() {
    let file = reciter(HARMONY_SCRIPT, HARMONY_TEMPLATE);
    let mut session = on_cpu(&file);
    let read = chat(&mut session, &[Message::user("Hi")], &options()).unwrap();
    assert_eq!(read, written("Dark.", "At once.", &[], FinishReason::Stop));
    for (options, effort) in [(options().with_reasoning_effort("high"), "high"), (options().with_think(false), "low")] {
        let refusal = chat(&mut session, &[Message::user("effort?")], &options).unwrap_err().to_string();
        assert!(refusal.contains(&format!("the effort is {effort}")), "{refusal}");
    }

    let run = |prompt| emberline("run --device cpu -t 1 --temp 0").arg(file.path()).flag("-p", prompt);
    let reply = run("Hi").json();
    assert_eq!([&reply["reasoning"], &reply["text"]], ["Dark.", "At once."]);
    run("effort?").flag("--reasoning-effort", "max").fails(1, "the effort is high");
    let prompt = emberline("template --reasoning-effort minimal").arg(file.path());
    prompt.pipe(r#"[{"role": "user", "content": "effort?"}]"#).fails(1, "the effort is low");
}

#[test]
fn gemma_4_reasons_calls_and_then_waits_for_the_result() {
    let template = "{{ tools | tojson }}{% for message in messages %}{{ message.content }}\
        {% if message.reasoning_content %}<|channel>thought{{ message.reasoning_content }}<channel|>{% endif %}\
        {% for call in message.tool_calls %}<|tool_call>call:{{ call.function.name }}\
        {text:<|\"|>{{ call.function.arguments.text }}<|\"|>,count:{{ call.function.arguments.count }}}<tool_call|>\
        {% endfor %}{% endfor %}";
    let script = "<|channel>·thought\nDark.\n·<channel|>·<|tool_call>·call:light{room:·<|\"|>·hall·<|\"|>·}·<tool_call|>·\
                  <|tool_response>·More";
    let expected = written("Dark.", "", &[r#"light{"room":"hall"}"#], FinishReason::ToolCalls);
    assert_eq!(reply(script, template, &with_tool()), expected);
}
