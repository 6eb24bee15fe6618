use serde_json::json;

use super::testing::*;
use super::*;
use crate::text::testing::TURN_END;
use crate::text::{Constraint, Conversation, Message, ReplyForm, Tool, ToolCall, ToolChoice};

fn xml_call(parameters: &str) -> String {
    format!("<tool_call>\n<function=f>\n{parameters}\n</function>\n</tool_call>")
}

#[test]
fn a_templates_format_is_what_it_renders_whatever_its_prose_says() {
    let format_of = |template: &str| {
        let model = model_with(template, false);
        let format = model.template.as_ref().unwrap().format();
        format!("{:?} {:?}", format.calls.map(|calls| calls.format), format.reasoning.map(|syntax| syntax.open))
    };
    let prose = "Write <tool_call>{}</tool_call>, <function=f><parameter=x> or [TOOL_CALLS].{# <think> #}";
    for (turn, expected) in [
        (HERMES, r#"Some(Hermes) Some("<think>")"#),
        (QWEN_XML, r#"Some(QwenXml) Some("<think>")"#),
        (MISTRAL, r#"Some(Mistral) Some("[THINK]")"#),
        (MISTRAL_WITH_IDS, "Some(Mistral) None"),
        (MISTRAL_LIST, "Some(MistralList) None"),
        (LLAMA3, "Some(Llama3) None"),
        (HARMONY, r#"Some(Harmony) Some("<|channel|>analysis<|message|>")"#),
        (GEMMA4, r#"Some(Gemma4) Some("<|channel>thought")"#),
        (GLM, r#"Some(Glm) Some("<think>")"#),
        (MINIMAX, r#"Some(MiniMax) Some("<think>")"#),
        (MUSE, r#"Some(Muse) Some("to=self<|message|>")"#),
        (DEEPSEEK, "Some(Bare) None"),
        (DEEPSEEK_FENCED, "Some(Fenced) None"),
        (GRANITE, "Some(Granite) None"),
        (KIMI, "Some(Kimi) None"),
        (SOLAR, r#"Some(Solar) Some("<|think|>")"#),
        (GIGACHAT, "Some(GigaChat) None"),
        (FUNCTIONARY, "Some(Functionary) None"),
        (APRIEL, r#"Some(Apriel) Some("Here are my reasoning steps:")"#),
        (NEMOTRON_NANO_2, "Some(NemotronNano2) None"),
        (&HERMES.replace("tool_call>", "tool_calls>"), r#"None Some("<think>")"#),
        (&QWEN_XML.replace("tool_call>", "seed:call>"), r#"None Some("<think>")"#),
        ("{{ message.content.split('</think>')[-1] }}", r#"None Some("<think>")"#),
        ("{{ message.content }}", "None None"),
    ] {
        assert_eq!(format_of(&format!("{prose}{}", template(turn))), expected, "{turn}");
    }
    let needs_tools = format!("{{% if not tools %}}{{{{ raise_exception('no') }}}}{{% endif %}}{}", template(HERMES));
    assert_eq!(format_of(&needs_tools), "Some(Hermes) None");
    let unknown = model_with(&format!("{prose}{}", template("{{ message.content }}")), false);
    let reader = Request::with_tool(&schema()).begin(&unknown).unwrap();
    let refused = recite(&unknown, &reader, &["<tool_call>\n", r#"{"name": "unknown"#], Ending::Turn);
    assert_eq!(refused.unwrap_err(), "<tool_call>\n", "the built-in form is enforced");
}

#[test]
fn reasoning_is_only_what_opens_the_reply() {
    let reply = "<think>\né < b\n\nso\n</think>\n\n  Yes <think>x</think> ";
    let reasons = Listener::new(HERMES, &Request::default());
    reasons.gives(reply, ["é < b\n\nso", "  Yes <think>x</think> ", ""]);
    reasons.gives("<think>\n\n</think>\n\nok", ["", "ok", ""]);
    Listener::new(LLAMA3, &Request::default()).gives(reply, ["", reply, ""]);
    Listener::new(MISTRAL, &Request::default()).gives("[THINK]a[/THINK]b", ["a", "b", ""]);
}

#[test]
fn a_reply_that_ends_in_half_a_marker_loses_nothing() {
    let listener = with_tool(HERMES);
    listener.gives(" <thi", ["", " <thi", ""]);
    listener.gives("<think>hm </thi", ["hm </thi", "", ""]);
    listener.gives("a <tool", ["", "a <tool", ""]);
}

#[test]
fn only_the_token_is_the_marker_where_the_vocabulary_has_it() {
    let Listener([(model, reader), _]) = with_tool(HERMES);
    let call = r#"{"name": "f", "arguments": {"path": "a"}}"#;
    let pieces = ["<think>", "Spelt </", "think", "> here.", "</think>", "<tool", "_call>", call];
    let sorted = recite(&model, &reader, &pieces, Ending::Turn).unwrap();
    let text = format!("<tool_call>{call}");
    assert_eq!(sorted, Sorted { reasoning: "Spelt </think> here.".into(), text, calls: Vec::new() });

    let required = Request { choice: ToolChoice::Required, ..Request::with_tool(&schema()) }.begin(&model).unwrap();
    assert_eq!(recite(&model, &required, &pieces[5..], Ending::Turn), Err(String::new()));
}

#[test]
fn json_arguments_are_kept_to_the_letter_in_any_order_and_spacing() {
    let listener = with_tool(HERMES);
    let arguments = r#"{"days": 123456789012345678901234, "path":"</tool_call>\u00e9\/\ud83e\udd80"}"#;
    let reply = format!("<think>hm</think>Let me see.\n<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n");
    listener.gives(&reply, ["hm", "Let me see.", &format!("f{arguments}")]);
    let reversed = "<tool_call>{\n  \"arguments\": {\"path\": \"a\"},\n  \"name\": \"f\"\n}</tool_call> Done";
    listener.gives(reversed, ["", " Done", r#"f{"path": "a"}"#]);
}

#[test]
fn a_call_that_has_begun_must_fit_its_tool_in_every_format() {
    for (turn, call) in [
        (HERMES, "So.\n<tool_call>\n{\"name\": \"@\", \"arguments\": #}\n</tool_call>"),
        (MISTRAL, "So.[TOOL_CALLS]@[ARGS]#"),
        (MISTRAL, "So.[TOOL_CALLS]@[CALL_ID]a1b2c3d4e[ARGS]#"),
        (MISTRAL_LIST, r#"So.[TOOL_CALLS][{"name": "@", "arguments": #}]"#),
        (HARMONY, "So.<|end|><|start|>assistant<|channel|>commentary to=functions.@ <|constrain|>json<|message|>#"),
        (HARMONY, "So.<|end|><|start|>assistant<|channel|>analysis to=functions.@<|message|>#"),
        (
            DEEPSEEK,
            "So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>@<｜tool▁sep｜>#<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (DEEPSEEK_FENCED, "So.<｜tool▁call▁begin｜>function<｜tool▁sep｜>@\n```json\n#\n```<｜tool▁call▁end｜>"),
        (KIMI, "So.<|tool_call_begin|>functions.@:12<|tool_call_argument_begin|>#<|tool_call_end|>"),
        (SOLAR, "<|content|>So.<|end|><|tool_call:begin|>a1<|tool_call:name|>@<|tool_call:args|>#<|tool_call:end|>"),
        (GIGACHAT, r#"So.<|function_call|>{"name": "@", "arguments": #}"#),
        (APRIEL, r#"So. <tool_calls>[{"name": "@", "arguments": #}]</tool_calls>"#),
        (GRANITE, r#"So.<|tool_call|>[{"name": "@", "arguments": #}]"#),
        (GRANITE, r#"So. <tool_call>[{"arguments": #, "name": "@"}]"#),
    ] {
        let listener = with_tool(turn);
        let call = |name, arguments| call.replace('@', name).replace('#', arguments);
        listener.gives(&call("f", r#"{"path": "a"}"#), ["", "So.", r#"f{"path": "a"}"#]);
        listener.refuses(&[&call("g", r#"{"path": "a"}"#)]);
        for wrong in [r#"{{"path": "a"}}"#, "{}", r#"{"path": 1}"#, r#"{"path": "a", "path": "b"}"#, r#"{"path": "a"#] {
            listener.refuses(&[&call("f", wrong)]);
        }
    }
    with_tool(HERMES).refuses(&["<tool_call>\n{{\"name\": \"f\"}}", "<tool_call>{{", "<tool_call>\nf(path='a')"]);
    with_tool(LLAMA3).refuses(&[r#"{"name": "f", "parameters": {}}"#, r#"{"parameters": {}, "name": "f"}"#]);
}

#[test]
fn what_is_no_call_stays_text() {
    for (turn, reply) in [
        (HERMES, "The <tool_call> tag opens a call, and </tool_call> ends it. "),
        (QWEN_XML, "See\n<function=g>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>"),
        (QWEN_XML, "Write <function=f> and then its parameters."),
        (LLAMA3, r#"{"name": "Ada", "parameters": {}}"#),
        (LLAMA3, r#"{"name": "f", "age": 1}"#),
        (LLAMA3, r#" Write {"name": "f", "parameters": {}}"#),
        (LLAMA3, " "),
        (GLM, "The <tool_call> tag opens a call."),
        (MINIMAX, r#"Write <minimax:tool_call> and <invoke name="f"> or <invoke name="g"></invoke>."#),
        (MUSE, "Write to=f or to=g."),
        (FUNCTIONARY, "Write <function=f> or <function=g>{}."),
        (NEMOTRON_NANO_2, "The <TOOLCALL> tag opens a call."),
        (GRANITE, "The <tool_call> tag opens a call."),
    ] {
        with_tool(turn).gives(reply, ["", reply, ""]);
    }
    for (turn, reply) in [
        (HERMES, r#"<tool_call>{"name": "f", "arguments": {"path": "Ro"#),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=path>\nRo"),
    ] {
        assert_eq!(with_tool(turn).read(reply, Ending::Cut).unwrap(), ["", reply, ""]);
    }
}

#[test]
fn a_call_in_reasoning_counts_only_if_it_ends_the_turn() {
    let json_call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"path\":\"a\"}}\n</tool_call>";
    for (turn, call) in [(HERMES, json_call), (QWEN_XML, &xml_call("<parameter=path>\na\n</parameter>"))] {
        let (listener, read) = (with_tool(turn), r#"f{"path":"a"}"#);
        let reply = format!("<think>\nList it.\n{call}");
        listener.gives(&reply, ["List it.", "", read]);
        listener.gives(&format!("{reply}\n{call}\n"), ["List it.", "", &format!("{read};{read}")]);
        listener.gives(&format!("{reply}\n</think>\nNo."), [&reply[8..], "No.", ""]);
        listener.gives(&format!("{reply} or not"), [&format!("{} or not", &reply[8..]), "", ""]);
        listener.gives("<think><tool_call>\n{{ oops</think>Hi", ["<tool_call>\n{{ oops", "Hi", ""]);
        assert_eq!(listener.read(&reply, Ending::Cut).unwrap(), [&reply[8..], "", ""]);

        let required = Listener::new(turn, &Request { choice: ToolChoice::Required, ..Request::with_tool(&schema()) });
        required.gives(&reply, ["List it.", "", read]);
        required.refuses(&["<think>No call", "<think>a</think>Hi"]);
    }
}

#[test]
fn a_faulty_call_that_would_end_open_reasoning_is_made_again() {
    let Listener([(model, mut reader), _]) = with_tool(HERMES);
    let constraint = reader.constraint.as_mut().unwrap();
    let write = |constraint: &mut Constraint, text: &str| {
        let mut pieces = cut(&model, text, || 3).into_iter();
        pieces.all(|piece| constraint.accept_piece(piece.as_bytes(), model.markers().spelt(piece)).unwrap())
    };
    let call = |path| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"path\": {path}}}}}\n</tool_call>");
    assert!(write(constraint, &format!("<think>{}", call("1"))));
    assert!(!constraint.accept(&model, TURN_END).unwrap());
    assert!(!write(constraint, "More"));
    assert!(write(constraint, "</think>\n\n"));
    assert!(!write(constraint, "Done") && !constraint.accept(&model, TURN_END).unwrap());
    assert!(write(constraint, &call("\"1\"")) && constraint.accept(&model, TURN_END).unwrap());
}

#[test]
fn an_xml_value_ends_where_the_call_goes_on() {
    let (listener, both) = (with_tool(QWEN_XML), r#"f{"path":"a.txt","text":"hello"}"#);
    for parameters in [
        "<parameter=path>\na.txt</parameter>\n<parameter=text>\nhello\n</parameter>",
        "<parameter=path>a.txt</parameter><parameter=text>hello</parameter>",
        "<parameter=path>\na.txt\n</parameter> \n\n<parameter=text>\nhello</parameter>",
        "<parameter=path>\na.txt\n<parameter=text>\nhello",
    ] {
        listener.gives(&xml_call(parameters), ["", "", both]);
    }
    let unclosed = "<tool_call>\n<function=f>\n<parameter=path>\na\n</parameter>\n</tool_call>";
    listener.gives(unclosed, ["", "", r#"f{"path":"a"}"#]);
    let untagged = "Let me look.\n\n<function=f>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>";
    listener.gives(untagged, ["", "Let me look.", r#"f{"path":"a"}"#]);
    for text in ["a </parameter> b", "a\n</parameter>\n<b>", " 12\n</function>", "a\n<parameter=path>", "\n\"a\"\n"] {
        let call = xml_call(&format!("<parameter=path>\n{text}\n</parameter>"));
        listener.gives(&call, ["", "", &format!("f{}", json!({"path": text}))]);
    }
}

#[test]
fn an_xml_value_ends_where_the_next_call_begins() {
    for choice in [ToolChoice::Auto, ToolChoice::Required] {
        let listener = Listener::new(QWEN_XML, &Request { choice, ..Request::with_tool(&schema()) });
        for end in ["</parameter>", "</function>"] {
            let calls =
                xml_call(&format!("<parameter=path>\na\n{end}\n<function=f>\n<parameter=path>\nb\n</parameter>"));
            listener.gives(&calls, ["", "", r#"f{"path":"a"};f{"path":"b"}"#]);
            listener.refuses(&[&calls.replacen("=path", "=text", 1)]);
        }
    }
}

#[test]
fn an_xml_call_is_mended_after_a_value_and_never_inside_it() {
    let listener = with_tool(QWEN_XML);
    let lacks_path = xml_call("<parameter=text>\na\n</parameter>");
    let (to_its_end, _) = lacks_path.split_at(lacks_path.find("\n</tool_call>").unwrap());
    listener.refuses(&[&lacks_path, to_its_end, &xml_call("<parameter=days>\nsoon\n</parameter>")]);
    let mended = format!("{to_its_end}\n<parameter=path>\nb\n</parameter>\n</function>");
    listener.gives(&mended, ["", "", r#"f{"text":"a","path":"b"}"#]);

    let only_path = Listener::new(QWEN_XML, &Request::with_tool(&json!({"properties": {"path": {"type": "string"}}})));
    let spare = xml_call("<parameter=path>\na\n</parameter>\n<parameter=mode>\nfast\n</parameter>");
    only_path.gives(&spare, ["", "", r#"f{"path":"a"}"#]);
}

#[test]
fn an_xml_value_has_the_type_that_its_schema_allows() {
    let nullable = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    for (subschema, text, expected) in [
        (json!({"type": "string"}), "None", r#""None""#),
        (json!({"type": "string", "minLength": 1}), "\"a\"", r#""\"a\"""#),
        (json!({"type": "string", "format": "date"}), "2026-01-31", r#""2026-01-31""#),
        (json!({"type": "integer"}), "123456789012345678901234", "123456789012345678901234"),
        (json!({"type": "boolean"}), "True", "true"),
        (json!({"enum": ["1", "2"]}), "2", r#""2""#),
        (json!({"enum": ["1", 2]}), "2", "2"),
        (json!({"enum": ["", " a", 2]}), "", r#""""#),
        (json!({"enum": ["", " a", 2]}), " a", r#"" a""#),
        (json!({"const": "true"}), "true", r#""true""#),
        (json!({"$ref": "#/$defs/chain"}), "12", r#""12""#),
        (json!({"allOf": [{"$ref": "#/$defs/id"}, {"maxLength": 2}]}), "12", r#""12""#),
        (json!({"oneOf": [{"const": "1"}, {"$ref": "#/properties/a"}]}), "7", r#""7""#),
        (json!({"type": ["string", "array"]}), "12", r#""12""#),
        (nullable.clone(), "None", "null"),
        (nullable, "12", r#""12""#),
        (json!({}), "[1]", "[1]"),
        (json!({"type": "array"}), r#"["</parameter></function>"]"#, r#"["</parameter></function>"]"#),
        (json!({"type": ["string", "integer"], "maximum": 9}), "12", r#""12""#),
        (json!({"type": ["string", "object"], "required": ["a"]}), "{}", r#""{}""#),
        (json!({"type": "string", "pattern": r"^src/|\.py$"}), "src/a.rs", r#""src/a.rs""#),
        (json!({"type": "string", "pattern": r"(^src/|\.py$)"}), "lib/a.py", r#""lib/a.py""#),
        (json!({"type": "string", "minLength": 1, "maxLength": 1_000_000}), "é\n\n<a>", r#""é\n\n<a>""#),
        (json!({"type": "string", "pattern": "b", "maxLength": 1_000_000}), "a b c", r#""a b c""#),
    ] {
        let definitions = json!({"chain": {"$ref": "#/$defs/id"}, "id": {"type": "string"}});
        let schema = json!({"properties": {"a": {"const": "7"}, "b": subschema}, "$defs": definitions});
        let call = xml_call(&format!("<parameter=b>\n{text}\n</parameter>"));
        Listener::new(QWEN_XML, &Request::with_tool(&schema)).gives(&call, ["", "", &format!("f{{\"b\":{expected}}}")]);
    }
}

#[test]
fn an_enforced_xml_value_keeps_its_limits_and_the_root_of_its_references() {
    let properties = json!({
        "a": {"type": "array", "items": {"enum": [1, 2]}},
        "b": {"$ref": "#/properties/a"},
        "c": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
        "d": {"type": "string", "format": "date"},
        "long": {"type": "string", "minLength": 1, "maxLength": 300},
    });
    let mut request =
        Request { choice: ToolChoice::Required, ..Request::with_tool(&json!({"properties": properties})) };
    let call = |name, text| xml_call(&format!("<parameter={name}>\n{text}\n</parameter>"));
    Listener::new(QWEN_XML, &request).gives(&call("d", "2026-01-31"), ["", "", r#"f{"d":"2026-01-31"}"#]);
    request.tools[0].strict = true;
    let listener = Listener::new(QWEN_XML, &request);
    listener.gives(&call("b", "[2]"), ["", "", r#"f{"b":[2]}"#]);
    listener.gives(&call("c", "abc"), ["", "", r#"f{"c":"abc"}"#]);
    listener.gives(&call("d", "\"2026-01-31\""), ["", "", r#"f{"d":"2026-01-31"}"#]);
    listener.gives(&call("long", r#""a\nb""#), ["", "", r#"f{"long":"a\nb"}"#]);
    listener.refuses(&[
        &call("long", &format!("\"{}\"", "a".repeat(301))),
        &call("b", "[3]"),
        &call("c", "abcd"),
        &call("c", "a1"),
        &call("d", "\"soon\""),
        &call("e", ""),
    ]);
}

#[test]
fn each_format_enforces_the_choice_of_tool() {
    for (turn, call, arguments) in [
        (HERMES, "<tool_call>\n{\"name\": \"@\", \"arguments\": #}\n</tool_call>", r#"{"path":"a"}"#),
        (MISTRAL, "[TOOL_CALLS]@[ARGS]#", r#"{"path":"a"}"#),
        (MISTRAL_LIST, r#"[TOOL_CALLS][{"name": "@", "arguments": #}]"#, r#"{"path":"a"}"#),
        (LLAMA3, r#"{"name": "@", "parameters": #}"#, r#"{"path":"a"}"#),
        (HARMONY, " to=functions.@<|channel|>commentary json<|message|>#", r#"{"path":"a"}"#),
        (QWEN_XML, "<tool_call>\n<function=@>\n#</function>\n</tool_call>", "<parameter=path>\na\n</parameter>\n"),
        (GEMMA4, "<|tool_call>call:@#<tool_call|>", r#"{path:<|"|>a<|"|>}"#),
        (GLM, "<tool_call>@\n#</tool_call>", "<arg_key>path</arg_key>\n<arg_value>a</arg_value>\n"),
        (MINIMAX, r#"<minimax:tool_call><invoke name="@">#</invoke>"#, r#"<parameter name="path">a</parameter>"#),
        (
            MUSE,
            r#" to=@<|message|><atem:function_calls><atem:invoke name="@">#</atem:invoke></atem:function_calls>"#,
            r#"<atem:parameter name="path">a</atem:parameter>"#,
        ),
        (DEEPSEEK, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>@<｜tool▁sep｜>#<｜tool▁call▁end｜>", r#"{"path":"a"}"#),
        (FUNCTIONARY, "<function=@>#</function>", r#"{"path":"a"}"#),
        (GRANITE, r#"<|tool_call|>[{"name": "@", "arguments": #}]"#, r#"{"path":"a"}"#),
    ] {
        let [f, f2, unknown] = &["f", "f2", "g"].map(|name| call.replace('@', name).replace('#', arguments));
        let tools = ["f", "f2"].map(|name| Tool::new(name, "", schema().to_string())).to_vec();
        let request = Request { tools, ..Request::default() };
        let read = ["", "", r#"f{"path":"a"}"#];

        let required = Listener::new(turn, &Request { choice: ToolChoice::Required, ..request.clone() });
        required.gives(f, read);
        required.refuses(&["", "Hi", unknown]);
        let named = Listener::new(turn, &Request { choice: ToolChoice::Named("f".into()), ..request.clone() });
        named.gives(f, read);
        named.refuses(&[f2, &format!("{f}\n{f}")]);

        let answer = r#"{"properties": {"name": {"type": "string"}}, "type": "object"}"#;
        let either = Listener::new(turn, &Request { schema: Some(answer.into()), ..request });
        either.gives(f, read);
        for answer in ["{\n  \"name\": \"fred\"\n}", r#"{"name": "<function=f></function>[TOOL_CALLS]"}"#] {
            either.gives(answer, ["", answer, ""]);
        }
        either.refuses(&["Hi", r#"{"name": 1}"#]);
    }
}

#[test]
fn a_schema_is_enforced_after_any_reasoning() {
    let request = Request { schema: Some(schema().to_string()), ..Request::default() };
    let (listener, answer) = (Listener::new(HERMES, &request), r#"{"path": "é"}"#);
    listener.gives(answer, ["", answer, ""]);
    listener.gives(&format!("<think>{{</think>\n\n{answer}"), ["{", answer, ""]);
    listener.refuses(&["", "{", "{}", "<think>a", "<think></think>a"]);
    Listener::new(LLAMA3, &request).refuses(&[&format!("<think></think>{answer}")]);
    let channels = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>";
    Listener::new(HARMONY, &request).gives(&format!("{channels}{answer}"), ["Hm", answer, ""]);
}

#[test]
fn a_final_message_is_continued_inside_its_reasoning_or_a_call() {
    let model = model_with(&template(MISTRAL), true);
    let request = Request::with_tool(&schema());
    let continued = |last: Message, marker: &str, rest: &str| {
        let messages = &[Message::user("[THINK][TOOL_CALLS]"), last];
        let conversation = Conversation { messages, variables: Default::default(), continues: true };
        let form = ReplyForm { schema: None, tools: &request.tools, choice: &request.choice, single_call: false };
        let (prompt, reader) = model.begin_chat(conversation, &form).unwrap();
        let marker = model.markers().spelt(marker).unwrap().token;
        assert_eq!(prompt.iter().filter(|&&token| token == marker).count(), 1, "the user's must stay text");
        let sorted = recite(&model, &reader, &cut(&model, rest, || 2), Ending::Turn).unwrap();
        [sorted.reasoning, sorted.text, sorted.calls.concat()]
    };
    let in_a_field = Message { reasoning: Some("Let me".into()), ..Message::assistant("") };
    for last in [Message::assistant("[THINK]Let me"), in_a_field] {
        assert_eq!(continued(last, "[THINK]", " see[/THINK]Yes"), [" see", "Yes", ""]);
    }
    let call = continued(Message::assistant("[TOOL_CALLS]f[ARGS]"), "[TOOL_CALLS]", r#"{"path":"a"}"#);
    assert_eq!(call, ["", "", r#"f{"path":"a"}"#]);
}

#[test]
fn harmony_shows_the_text_beside_a_call_as_reasoning() {
    let model = model_with(&template(HARMONY), true);
    let mut message = Message { reasoning: Some("Hm.".into()), ..Message::assistant("Looking.") };
    let shown = |message: &Message| {
        let json = message.to_json(model.template.as_ref().unwrap());
        json!([json["thinking"], json["content"]])
    };
    assert_eq!(shown(&message), json!(["Hm.", "Looking."]));
    message.tool_calls.push(ToolCall::new("1", "f", "{}"));
    assert_eq!(shown(&message), json!(["Hm.\n\nLooking.", ""]));
}

#[test]
fn an_unfinished_call_shows_what_is_settled_of_its_arguments() {
    let text = serde_json::json!({"type": "string"});
    let schema = serde_json::json!({"properties": {"path": text, "lines": {"type": "integer"}, "text": text}});
    let xml = "<tool_call>\n<function=f>\n<parameter=path>\na\n</parameter>\n<parameter=";
    for (turn, written, expected) in [
        (HERMES, r#"<tool_call>{"name": "f", "arguments": {"path": "a"#.to_owned(), Some(r#"{"path": "a"#)),
        (HERMES, r#"<tool_call>{"name": "f", "arguments": {} "#.to_owned(), Some("{}")),
        (HERMES, r#"<tool_call>{"arguments": {"path": "a"#.to_owned(), None),
        (LLAMA3, r#"{"name": "f", "parameters": {"pa"#.to_owned(), Some(r#"{"pa"#)),
        (MISTRAL, r#"[TOOL_CALLS]f[ARGS]{"pa"#.to_owned(), Some(r#"{"pa"#)),
        (DEEPSEEK, r#"<｜tool▁call▁begin｜>f<｜tool▁sep｜>{"pa"#.to_owned(), Some(r#"{"pa"#)),
        (GEMMA4, r#"<|tool_call>call:f{lines:12,text:<|"|>a"b<|"#.to_owned(), Some(r#"{"lines":12,"text":"a\"b"#)),
        (
            GLM,
            "<tool_call>f<arg_key>path</arg_key><arg_value>a</arg_value><arg_key>".to_owned(),
            Some(r#"{"path":"a""#),
        ),
        (QWEN_XML, format!("{xml}lines>\n12"), Some(r#"{"path":"a","lines":"#)),
        (QWEN_XML, format!("{xml}text>\n[1, 2, 3, 4, 5, 6, 7, 8, 9"), Some(r#"{"path":"a","text":"#)),
        (
            QWEN_XML,
            format!("{xml}text>\nA \"long\" line of text\n</para"),
            Some(r#"{"path":"a","text":"A \"long\" line of text"#),
        ),
    ] {
        let mut parser = Request::with_tool(&schema).begin(&model_with(&template(turn), false)).unwrap().parser;
        parser.push(written.as_bytes());
        while parser.next_part().is_some() {}
        assert_eq!(parser.unfinished_call(), expected.map(|arguments| ("f".into(), arguments.into())), "{written}");
    }
}

#[test]
fn a_template_that_only_describes_the_built_in_form_is_given_the_tools() {
    let describes = |prose: &str| {
        let source = format!("{prose}{{% for message in messages %}}{{{{ message.content }}}}{{% endfor %}}");
        model_with(&source, false).template.unwrap().format().calls.is_some_and(|calls| calls.shows_tools)
    };
    assert!(describes(r#"{{ tools | tojson }} Write <tool_call> {"name": NAME, "arguments": OBJECT}</tool_call>"#));
    assert!(!describes(r#"Write <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call>"#));
    assert!(!describes("{{ tools | tojson }} Write <tool_call>\n<invoke NAME></tool_call>"))
}
