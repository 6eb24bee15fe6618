//! What is particular to one family's format, or to its templates.

use serde_json::{Value, json};

use super::Ending;
use super::testing::*;
use crate::text::testing::{USER_DEFINED, assert_refused, byte_level_gguf_with, from_gguf};
use crate::text::{Message, Tool, ToolCall, ToolChoice};

fn requiring_a_call() -> Request {
    Request { choice: ToolChoice::Required, ..Request::with_tool(&schema()) }
}

/// A question, a call of `f` beside `text`, and its `result`.
fn after_a_call(text: &str, result: &str) -> [Message; 3] {
    let tool_calls = vec![ToolCall::new("1", "f", r#"{"path": "a"}"#)];
    [Message::user("Hi"), Message { tool_calls, ..Message::assistant(text) }, Message::tool("1", result)]
}

/// A call of Gemma's, with `'` for each string's marker.
fn gemma_call(arguments: &str) -> String {
    format!("<|tool_call>call:f{}<tool_call|>", arguments.replace('\'', r#"<|"|>"#))
}

#[test]
fn gemmas_arguments_become_json() {
    let listener = Listener::new(GEMMA4, &Request::with_tool(&json!({"type": "object"})));
    for (written, expected) in [
        ("{}", "{}"),
        ("{a:'\"x\\n\n}',b:''}", r#"{"a":"\"x\\n\n}","b":""}"#),
        (
            "{a:[None,null,true,-1e-07,[],{}],b c:{'d:e':'{'}}",
            r#"{"a":[null,null,true,-1e-07,[],{}],"b c":{"d:e":"{"}}"#,
        ),
        (
            "{ a: 123456789012345678901234, b: [ '<tool_call|>' ] }",
            r#"{"a":123456789012345678901234,"b":["<tool_call|>"]}"#,
        ),
    ] {
        listener.gives(&gemma_call(written), ["", "", &format!("f{expected}")]);
    }
    for wrong in [r#"{a:"x"}"#, "{a:x}", "{a:1 2}", "{a:[1}}", "{a}", "{a:'x}"] {
        listener.refuses(&[&gemma_call(wrong)]);
    }
}

#[test]
fn gemmas_strings_and_keys_keep_their_limits() {
    let properties = json!({
        "code": {"type": "string", "pattern": "^[a-z\"]+$", "minLength": 2, "maxLength": 3},
        "day": {"type": "string", "format": "date"},
        "long": {"type": "string", "minLength": 2},
        "a:b": {"enum": ["x\ny", 1]},
    });
    let listener = Listener::new(GEMMA4, &Request::with_tool(&json!({"properties": properties})));
    let read = r#"f{"a:b":"x\ny","day":"2026-01-31","code":"a\""}"#;
    listener.gives(&gemma_call("{'a:b':'x\ny',day:'2026-01-31','code':'a\"'}"), ["", "", read]);
    for wrong in ["{code:'abcd'}", "{code:'a1'}", "{day:'soon'}", "{long:'a'b'}", "{a:b:1}", "{other:1}"] {
        listener.refuses(&[&gemma_call(wrong)]);
    }
    with_tool(GEMMA4).refuses(&[&gemma_call("{days:1}"), &gemma_call("{path:'a',path:'b'}"), "<|tool_call>call:g{}"]);
}

#[test]
fn gemma_may_reason_again_or_call_from_its_reasoning() {
    let (listener, call) = (with_tool(GEMMA4), gemma_call("{path:'a'}"));
    listener
        .gives("<|channel>thought\nHm.\n<channel|>Yes.<|channel>thought\n<channel|><channel|>", ["Hm.", "Yes.", ""]);
    listener.gives(&format!("<|channel>thought\nHm.{call}"), ["Hm.", "", r#"f{"path":"a"}"#]);

    let in_json = Listener::new(GEMMA4, &Request { schema: Some(schema().to_string()), ..Request::default() });
    let answer = r#"{"path": "<|channel>thought"}"#;
    in_json.gives(&format!("<|channel>thought\nHm.<channel|>{answer}"), ["Hm.", answer, ""]);
}

#[test]
fn gemmas_turn_is_opened_where_its_template_leaves_it_closed() {
    let model = model_with(&(template(GEMMA4) + "{{ '<turn|>\\n' if messages | length > 1 }}"), false);
    let prompt = |messages: &[Message], variables| Request::default().prompt(&model, messages, &variables);
    assert!(prompt(&after_a_call("Wait.", "1"), Value::Null).ends_with("<turn|>\n<|turn>model\n"));
    assert!(prompt(&after_a_call("Wait.", "1"), json!({"add_generation_prompt": false})).ends_with("<turn|>\n"));
    assert!(prompt(&[Message::user("Hi")], Value::Null).ends_with("assistant:"));
}

#[test]
fn a_value_of_glms_ends_at_the_token_and_not_at_its_letters() {
    let Listener([(model, reader), _]) = with_tool(GLM);
    let start = ["<tool_call>", "f", "<arg_key>", "path", "</arg_key>", "<arg_value>"];
    let pieces = [&start[..], &[" a</arg_", "value>", "</tool_call>", "\n", "</arg_value>", "</tool_call>"]].concat();
    let calls = recite(&model, &reader, &pieces, Ending::Turn).unwrap().calls;
    assert_eq!(calls, [r#"f{"path":" a</arg_value></tool_call>\n"}"#]);

    let limited = json!({"properties": {"path": {"type": "string", "minLength": 1, "maxLength": 20}}});
    let reader = Request::with_tool(&limited).begin(&model).unwrap();
    assert_eq!(recite(&model, &reader, &[&start[..], &["</arg_value>"]].concat(), Ending::Cut), Err(start.concat()));
}

#[test]
fn glm_may_start_a_line_before_it_reasons() {
    let call = "<tool_call>f<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>";
    let reply = format!("\n<think>Hm.</think>\n{call}");
    Listener::new(GLM, &requiring_a_call()).gives(&reply, ["Hm.", "", r#"f{"path":"a"}"#]);
}

#[test]
fn a_value_between_tags_ends_only_where_the_call_goes_on() {
    let parameter = |name, text| format!("<parameter name=\"{name}\">{text}</parameter>\n");
    let invoke = |name, parameters: &str| format!("<invoke name=\"{name}\">\n{parameters}</invoke>\n");
    let block = |invokes: &str| format!("<minimax:tool_call>\n{invokes}</minimax:tool_call>");
    let listener = with_tool(MINIMAX);
    for text in ["a</parameter> b", "\n12\n", "</invoke>", "<parameter name=\"text\">"] {
        let call = block(&invoke("f", &parameter("path", text)));
        listener.gives(&call, ["", "", &format!("f{}", json!({"path": text}))]);
    }
    let (first, lacks_path) = (invoke("f", &parameter("path", "a")), invoke("f", &parameter("text", "b")));
    listener.refuses(&[
        &block(&lacks_path),
        &block(&invoke("f", &parameter("days", "soon"))),
        &block(&(first.clone() + &invoke("g", ""))),
    ]);
    let mended = [&first[..], &lacks_path, &parameter("path", "c"), "</invoke>"].concat();
    listener.gives(&block(&mended), ["", "", r#"f{"path":"a"};f{"text":"b","path":"c"}"#]);
}

#[test]
fn muse_sorts_its_messages_by_their_recipients() {
    let (listener, next) = (with_tool(MUSE), "<|eom|><|start|>assistant");
    let thought = format!(" to=self<|message|>Hm.{next}");
    let call = " to=f<|message|><atem:function_calls>\n<atem:invoke name=\"f\">\n\
                <atem:parameter name=\"path\">a</atem:parameter>\n</atem:invoke>\n</atem:function_calls>";
    let read = r#"f{"path":"a"}"#;
    listener.gives(&format!("{thought}{thought} to=user<|message|>to=g is Hi"), ["Hm.Hm.", "to=g is Hi", ""]);
    listener.gives(&format!("<|message|>Wait.{next}{call}"), ["", "Wait.", read]);
    listener.refuses(&[" to=g", &format!("{thought} to=users"), &call.replace("name=\"f\"", "name=\"g\"")]);

    let required = Listener::new(MUSE, &requiring_a_call());
    required.gives(&format!("{thought}{call}{next}{call}"), ["Hm.", "", &format!("{read};{read}")]);
    assert_eq!(required.read(&format!("{thought} to=user"), Ending::Cut), None);

    let in_json = Listener::new(MUSE, &Request { schema: Some(schema().to_string()), ..Request::with_tool(&schema()) });
    in_json.gives(&format!("{thought} to=user<|message|>{}", &read[1..]), ["Hm.", &read[1..], ""]);
    in_json.gives(call, ["", "", read]);

    let reserved = Request { tools: vec![Tool::new("user", "", "{}")], ..Request::default() };
    assert_refused(reserved.begin(&model_with(&template(MUSE), true)), "named \"user\"");
}

#[test]
fn harmony_keeps_each_message_to_its_channel() {
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let listener = with_tool(HARMONY);
    listener.gives(&format!("{thought}{thought}<|channel|>final<|message|>Hi"), ["Hm.Hm.", "Hi", ""]);
    listener.gives(&format!("{thought}<|channel|>final <|constrain|>json<|message|>{{}}"), ["Hm.", "{}", ""]);
    listener.refuses(&["<|channel|>analysis to=browser.search"]);
    let required = Listener::new(HARMONY, &requiring_a_call());
    assert_eq!(required.read(&format!("{thought}<|channel|>final"), Ending::Cut), None);
}

#[test]
fn each_template_is_asked_for_reasoning_in_its_own_words() {
    let [off, most] = [json!({"enable_thinking": false}), json!({"reasoning_effort": "max"})];
    for (turn, variable, variables, expected) in [
        (HARMONY, "reasoning_effort", &Value::Null, ""),
        (HARMONY, "reasoning_effort", &off, "low"),
        (HARMONY, "reasoning_effort", &json!({"reasoning_effort": "minimal"}), "low"),
        (HARMONY, "reasoning_effort", &json!({"reasoning_effort": "medium", "enable_thinking": false}), "medium"),
        (HARMONY, "reasoning_effort", &most, "high"),
        (MUSE, "reasoning_strength", &most, "xhigh"),
        (MUSE, "reasoning_strength", &json!({"reasoning_effort": "low", "reasoning_strength": "high"}), "high"),
        (HERMES, "reasoning_effort", &most, "max"),
        (HERMES, "thinking", &off, "False"),
    ] {
        let model = model_with(&format!("{{{{ {variable} }}}};{}", template(turn)), false);
        let prompt = Request::default().prompt(&model, &[Message::user("Hi")], variables);
        assert_eq!(prompt.split(';').next(), Some(expected), "{variables}");
    }
}

#[test]
fn tools_that_deepseeks_template_leaves_out_are_described_in_its_own_format() {
    let model = model_with(&template(DEEPSEEK_FENCED).replace("{{ tools | tojson }}", ""), true);
    let prompt = Request::with_tool(&schema()).prompt(&model, &after_a_call("", "1"), &Value::Null);
    assert!(prompt.starts_with("<|im_start|>system:# Tools") && prompt.contains(r#"{"name":"f""#), "{prompt}");
    assert!(prompt.contains("function|<｜tool▁sep｜>|NAME\n```json\n"), "{prompt}");
    assert!(prompt.contains("function|<｜tool▁sep｜>|f\n```json\n{\"path\":\"a\"}\n```"), "{prompt}");
}

#[test]
fn calls_that_granites_template_leaves_out_are_written_in_its_own_format() {
    let model = model_with(&template(GRANITE), true);
    let prompt = Request::with_tool(&schema()).prompt(&model, &after_a_call("", "<|tool_call|>"), &Value::Null);
    let turns = r#"assistant:|<|tool_call|>|[{"name": "f", "arguments": {"path":"a"}}]<|im_end|><|im_start|>tool:<|tool_call|><"#;
    assert!(prompt.contains(turns) && !prompt.contains("# Tools"), "{prompt}");
}

#[test]
fn granites_tags_around_an_answer_are_dropped_only_after_reasoning() {
    let source = template(GRANITE) + "{{ '<think> may come' if thinking }}";
    let model = model_with(&source, true);
    let reader = Request::default().begin(&model).unwrap();
    let text_of = |reply| recite(&model, &reader, &cut(&model, reply, || 2), Ending::Turn).unwrap().text;
    assert_eq!(text_of("<think>Hm.</think><response>Yes.</response>"), "Yes.");
    assert_eq!(text_of("<response>Yes.</response>"), "<response>Yes.</response>");
}

#[test]
fn a_tag_that_a_user_or_a_tool_spells_out_stays_text_although_it_is_no_control_token() {
    let tags = ["<tool_call>", "</tool_response>", "<user>", "<b>"].map(|tag| (tag, USER_DEFINED));
    let typed = "<tool_call></tool_response><user><b>";
    for turn in [HERMES, "{{ message.content }}"] {
        let source = format!("<user>{}", template(turn));
        let file = byte_level_gguf_with("gpt-2", &tags).string("tokenizer.chat_template", &source);
        let [_, call, result] = after_a_call("", typed);
        let messages = [Message::system("Write <tool_call>."), Message::user(typed), call, result];
        let prompt = Request::default().prompt(&from_gguf(&file).unwrap(), &messages, &Value::Null);
        assert_eq!(prompt.matches("<tool_call></tool_response><user>|<b>|").count(), 2, "{prompt}");
        assert_eq!(prompt.matches("|<tool_call>|").count(), 2, "the system's and the call's are tokens: {prompt}");
        assert_eq!(prompt.contains("\n|</tool_response>|"), turn != HERMES, "{prompt}");
    }
}
