//! The Responses and Messages APIs, and the routes that count.

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::client::*;
use crate::reciter::reciter;
use crate::replies::{HARMONY_SCRIPT, HARMONY_TEMPLATE, reasoning_template};
use crate::serve::{assert_fits, finite_schema, serve, with_tools};
use crate::support::*;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const COUNT: &str = "/v1/messages/count_tokens";
const SCRIPT: &str = "<think>·\nIt is· dark.\n·</think>·\n\nAt· once.·<tool_call>·\n{\"name\": \"home.light\", \"arguments\": {\"ro·om\": \"ha·ll\"}}\n·</tool_call>";
const ARGUMENTS: &str = r#"{"room": "hall"}"#;

/// A server whose model reasons, speaks, and then calls `home.light`. Its file must outlive it.
fn reciting() -> (Server, NamedTempFile) {
    let model = reciter(SCRIPT, &reasoning_template());
    (Server::start(emberline("serve --device cpu -t 1 --temp 0").arg(model.path())), model)
}

fn room() -> Value {
    json!({"type": "object", "properties": {"room": {"type": "string"}}})
}

fn response_request() -> Value {
    let light = json!({"type": "function", "name": "light", "parameters": room()});
    let tools = json!([
        {"type": "namespace", "name": "home", "description": "", "tools": [light]},
        {"type": "web_search", "external_web_access": false},
    ]);
    json!({"input": "Lights!", "tools": tools, "store": false, "include": ["reasoning.encrypted_content"]})
}

fn message_request() -> Value {
    json!({
        "messages": [{"role": "user", "content": "Lights!"}],
        "tools": [{"name": "home.light", "input_schema": room()}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "max_tokens": 100,
    })
}

fn streamed(server: &Server, path: &str, request: &Value) -> Vec<Value> {
    server.post(path, &with(request, json!({"stream": true}))).events()
}

/// The texts at `pointer` in those events that have one.
fn texts<'a>(events: impl IntoIterator<Item = &'a Value>, pointer: &str) -> Vec<&'a str> {
    events.into_iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

fn of_type<'a>(events: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    events.iter().filter(move |event| event["type"] == kind)
}

#[test]
fn a_response_has_an_item_for_reasoning_text_and_each_call() {
    let (server, _model) = reciting();
    let events = streamed(&server, RESPONSES, &response_request());
    let whole = server.post(RESPONSES, &response_request()).json(200);
    for response in [&whole, &events.last().unwrap()["response"]] {
        let output = response["output"].as_array().unwrap();
        assert_eq!(texts(output, "/type"), ["reasoning", "message", "function_call"]);
        assert_eq!(texts(output, "/content/0/text"), ["It is dark.", "At once."]);
        assert_eq!(["namespace", "name", "arguments"].map(|key| &output[2][key]), ["home", "light", ARGUMENTS]);
        assert_eq!((&response["status"], &response["tools"]), (&json!("completed"), &response_request()["tools"]));
        let usage = &response["usage"];
        assert_eq!([&usage["output_tokens"], &usage["output_tokens_details"]["reasoning_tokens"]], [12, 3]);
    }
    assert!((0..).zip(&events).all(|(number, event)| event["sequence_number"] == number));
    let mut kinds: Vec<_> = texts(&events, "/type").iter().map(|kind| &kind["response.".len()..]).collect();
    kinds.dedup();
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed";
    assert_eq!(kinds.join(" "), expected);
    let pieces = texts(of_type(&events, "response.function_call_arguments.delta"), "/delta");
    assert_eq!(pieces, [r#"{"ro"#, r#"om": "ha"#, r#"ll"}"#]);
    let done: Value = of_type(&events, "response.output_item.done").map(|event| event["item"].clone()).collect();
    assert_eq!(done, events.last().unwrap()["response"]["output"]);
}

#[test]
fn a_message_has_a_block_for_thinking_text_and_each_call() {
    let (server, _model) = reciting();
    let whole = server.post(MESSAGES, &message_request()).json(200);
    let [thinking, text, call] = [0, 1, 2].map(|index| &whole["content"][index]);
    assert_eq!([&thinking["thinking"], &text["text"], &call["name"]], ["It is dark.", "At once.", "home.light"]);
    assert_eq!((&call["input"], &whole["stop_reason"]), (&json!({"room": "hall"}), &json!("tool_use")));

    let events = streamed(&server, MESSAGES, &message_request());
    let mut kinds = texts(&events, "/type");
    kinds.dedup();
    let block = "content_block_start content_block_delta content_block_stop ";
    assert_eq!(kinds.join(" "), format!("message_start {}message_delta message_stop", block.repeat(3)));
    assert_eq!(texts(&events, "/content_block/type"), ["thinking", "text", "tool_use"]);
    let joined = ["thinking", "text", "partial_json"].map(|key| texts(&events, &format!("/delta/{key}")).concat());
    assert_eq!(joined, ["It is dark.", "At once.", ARGUMENTS]);
    assert_eq!(texts(&events, "/delta/partial_json").len(), 3);

    let counted = number(&server.post(COUNT, &message_request()).json(200), "input_tokens");
    let usage = &events[events.len() - 2]["usage"];
    assert_eq!(number(&whole["usage"], "input_tokens"), counted);
    assert_eq!([number(usage, "input_tokens"), number(usage, "cache_read_input_tokens")], [1.0, counted - 1.0]);
}

#[test]
fn a_call_that_a_limit_cuts_short_is_never_given_as_whole() {
    let (server, _model) = reciting();
    let request = with(&response_request(), json!({"max_output_tokens": 9}));
    let events = streamed(&server, RESPONSES, &request);
    let last = events.last().unwrap();
    let output = last["response"]["output"].as_array().unwrap();
    assert_eq!([&last["type"], &output[2]["arguments"]], ["response.incomplete", r#"{"room": "ha"#]);
    assert_eq!(texts(output, "/status"), ["completed", "completed", "incomplete"]);
    let at_once = streamed(&server, RESPONSES, &with(&request, json!({"max_output_tokens": 8})));
    assert_eq!(texts(&at_once, "/response/output/2/arguments"), [r#"{"ro"#]);
    let whole = server.post(RESPONSES, &request).json(200);
    assert_eq!(texts(whole["output"].as_array().unwrap(), "/type"), ["reasoning", "message"]);
    assert_eq!(whole["incomplete_details"]["reason"], "max_output_tokens");

    let events = streamed(&server, MESSAGES, &with(&message_request(), json!({"max_tokens": 9})));
    assert_eq!(texts(&events, "/delta/stop_reason"), ["max_tokens"]);
    let events = streamed(&server, MESSAGES, &with(&message_request(), json!({"stop_sequences": ["x", "hall"]})));
    assert_eq!(texts(&events, "/content_block/type"), ["thinking", "text"]);
    assert_eq!(events[events.len() - 2]["delta"], json!({"stop_reason": "stop_sequence", "stop_sequence": "hall"}));
}

/// The cache shows whether two prompts are the same to the token.
#[test]
fn the_three_apis_give_one_conversation_the_same_prompt() {
    let template = file(format!(
        "{{% for message in messages %}}{{{{ message.reasoning_content }}}}{{% endfor %}}{}",
        include_str!("../../examples/tools.jinja")
    ));
    let server = Server::start(serve("-c 1024").flag("--chat-template-file", template.path()));
    let call = |id| json!({"id": id, "function": {"name": "light", "arguments": ARGUMENTS}});
    let chat = json!({"max_tokens": 1, "tools": [{"function": {"name": "light", "parameters": room()}}], "messages": [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "Lights!"},
        {"role": "assistant", "reasoning_content": "Dark.", "content": "At once.", "tool_calls": [call("a"), call("b")]},
        {"role": "tool", "tool_call_id": "a", "content": "on"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: broken"},
        {"role": "user", "content": "Well?"},
    ]});
    let tokens = number(&server.post(CHAT, &chat).json(200)["usage"], "prompt_tokens");

    let call = |id| json!({"type": "function_call", "call_id": id, "name": "light", "arguments": ARGUMENTS});
    let tools = json!([{"type": "function", "name": "light", "parameters": room()}]);
    let response = json!({"max_output_tokens": 1, "tools": tools, "instructions": "Be brief.", "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
        {"role": "user", "content": "Lights!"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Dark."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "At once."}]},
        call("a"),
        call("b"),
        {"type": "function_call_output", "call_id": "a", "output": "on"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Error: broken"}]},
        {"role": "user", "content": "Well?"},
    ]});
    let usage = server.post(RESPONSES, &response).json(200)["usage"].take();
    assert_eq!(
        [number(&usage, "input_tokens"), number(&usage["input_tokens_details"], "cached_tokens")],
        [tokens, tokens - 1.0]
    );

    let call = |id| json!({"type": "tool_use", "id": id, "name": "light", "input": {"room": "hall"}});
    let system = json!([{"type": "text", "text": "Be brief.\n\nBe kind.", "cache_control": {"type": "ephemeral"}}]);
    let message = json!({"max_tokens": 1, "tools": [{"name": "light", "input_schema": room()}], "system": system, "messages": [
        {"role": "user", "content": "Lights!"},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Dark.", "signature": "any"}, {"type": "text", "text": "At once."}, call("a"), call("b"),
        ]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "on"}]},
            {"type": "tool_result", "tool_use_id": "b", "content": "broken", "is_error": true},
            {"type": "text", "text": "Well?"},
        ]},
    ]});
    let usage = server.post(MESSAGES, &message).json(200)["usage"].take();
    assert_eq!([number(&usage, "input_tokens"), number(&usage, "cache_read_input_tokens")], [1.0, tokens - 1.0]);
}

#[test]
fn both_apis_take_a_schema_and_a_prefill() {
    let server = with_tools();
    let format = json!({"type": "json_schema", "name": "forecast", "schema": finite_schema()});
    let (question, start) = (json!({"role": "user", "content": "Hi"}), r#"{"unit": "F""#);
    for prefill in ["", start] {
        let begun = json!({"role": "assistant", "content": prefill, "status": "in_progress"});
        let request = json!({"input": [question, begun], "text": {"format": format}});
        let response = server.post(RESPONSES, &request).json(200);
        let request = json!({"messages": [question, begun], "output_config": {"format": format}, "max_tokens": 200});
        let message = server.post(MESSAGES, &request).json(200);
        for rest in [&response["output"][0]["content"][0]["text"], &message["content"][0]["text"]] {
            assert_fits(&format!("{prefill}{}", rest.as_str().unwrap()).into());
        }
        assert_eq!(message["stop_reason"], "end_turn");
    }
}

#[test]
fn a_turn_that_comes_in_pieces_is_one_turn() {
    let server = with_tools();
    let tokens = |path, key: &str, turns: &[(&str, &str)]| {
        let turn = |&(role, text): &(&str, &str)| json!({"role": role, "content": text, "status": "incomplete"});
        let request = json!({key: turns.iter().map(turn).collect::<Value>(), "max_tokens": 0});
        number(&server.post(path, &request).json(200)["usage"], "input_tokens")
    };
    let pieces = [("user", "Hi"), ("assistant", "The s"), ("assistant", "un")];
    assert_eq!(tokens(RESPONSES, "input", &pieces), tokens(RESPONSES, "input", &[pieces[0], ("assistant", "The sun")]));
    let joined = [("user", "Hi\nHi"), ("assistant", "The s\nun")];
    assert_eq!(tokens(MESSAGES, "messages", &[&pieces[..1], &pieces].concat()), tokens(MESSAGES, "messages", &joined));
}

#[test]
fn what_cannot_be_served_is_refused_in_each_apis_own_shape() {
    let server = Server::start(serve("--chat-template-file examples/tools.jinja -c 64"));
    let image = json!([{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]);
    for (more, cause) in [
        (json!({"previous_response_id": "resp_1"}), "stores no responses"),
        (json!({"store": true}), "stores no responses"),
        (json!({"input": [{"type": "item_reference", "id": "msg_1"}]}), "stores no responses"),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (json!({"input": image}), "input[0].content[0]: the model reads no images"),
        (json!({"input": [{"type": "function_call", "name": "f"}]}), "input[0].call_id"),
        (json!({"input": null}), "input: this is missing"),
        (json!({"n": 2}), "n: "),
        (json!({"input": "7".repeat(99)}), "maximum context length is 64"),
    ] {
        server.post(RESPONSES, &with(&json!({"input": "Hi"}), more)).fails(400, cause);
    }
    server.send("GET /v1/responses/resp_1", "", "").fails(400, "stores no responses");

    let user = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let fails = |response: Response, status, kind: &str, cause: &str| {
        let body = response.json(status);
        assert_eq!([&body["type"], &body["error"]["type"]], ["error", kind]);
        assert!(body["error"]["message"].as_str().unwrap().contains(cause), "{body}");
    };
    for (more, cause) in [
        (user(json!([{"type": "image", "source": {"type": "url", "url": "x"}}])), "messages[0].content[0]"),
        (json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "tools[0].type"),
        (json!({"tool_choice": {"type": "tool"}}), "tool_choice.name"),
        (json!({"messages": []}), "empty"),
        (user("7".repeat(99).into()), "prompt is too long"),
    ] {
        fails(server.post(MESSAGES, &with(&user("Hi".into()), more)), 400, "invalid_request_error", cause);
    }
    fails(server.send("GET /v1/messages/batches", "", ""), 404, "not_found_error", "batches");
    assert!(number(&server.post(COUNT, &user("7".repeat(99).into())).json(200), "input_tokens") > 99.0);
    let filled =
        server.post(MESSAGES, &with(&user("".into()), json!({"max_tokens": 999, "ignore_eos": true}))).json(200);
    assert_eq!(filled["stop_reason"], "model_context_window_exceeded");

    let server = Server::start(serve("--chat-template-file examples/tools.jinja --api-key secret"));
    let send = |route, key| server.send(route, &format!("x-api-key: {key}\r\n"), &user("Hi".into()).to_string());
    fails(send("POST /v1/messages", "wrong"), 401, "authentication_error", "x-api-key");
    send("POST /v1/messages/count_tokens", "secret").json(200);
    for route in ["GET /metrics", "POST /tokenize", "POST /v1/responses"] {
        send(route, "wrong").fails(401, "API key");
    }
}

#[test]
fn tokens_timings_and_metrics_agree() {
    let server = Server::start(serve(""));
    let tokens = |more| server.post("/tokenize", &with(&json!({"content": "Tom é"}), more)).json(200)["tokens"].take();
    let (plain, prompt) = (tokens(json!({})), tokens(json!({"add_special": true})));
    assert_eq!(prompt.as_array().unwrap()[1..], plain.as_array().unwrap()[..]);
    let pieces = tokens(json!({"with_pieces": true}));
    assert_eq!((&pieces[0]["id"], &pieces.as_array().unwrap().last().unwrap()["piece"]), (&plain[0], &json!([0xA9])));

    let (request, length) =
        (json!({"prompt": "Tom é", "max_tokens": 5, "ignore_eos": true}), prompt.as_array().unwrap().len());
    let whole = server.post(TEXT_PATH, &request).json(200);
    let last = server.post(TEXT_PATH, &with(&request, json!({"stream": true}))).chunks().last().unwrap();
    let counts = |reply: &Value| {
        ["prompt_n", "cache_n", "predicted_n", "passes"].map(|key| number(&reply["timings"], key) as usize)
    };
    assert_eq!([counts(&whole), counts(&last)], [[length, 0, 5, 5], [1, length - 1, 5, 5]]);
    assert_near(&whole["timings"], "predicted_per_second", 4e3 / number(&whole["timings"], "predicted_ms"), 1e-6);

    let metrics = server.send("GET /metrics", "", "").text(200);
    for (name, value) in [
        ("replies_total", 2),
        ("prompt_tokens_total", 2 * length),
        ("reply_tokens_total", 10),
        ("requests_in_progress", 0),
    ] {
        assert!(metrics.contains(&format!("\nemberline_{name} {value}\n")), "{metrics}");
    }
}

#[test]
fn a_suffix_asks_for_the_middle() {
    let model = reciter("<fim_prefix>·<fim_suffix>·<fim_middle>·gap", "");
    let server = Server::start(emberline("serve --device cpu -t 1 --temp 0").arg(model.path()));
    let complete = |request| server.post(TEXT_PATH, &request).json(200);
    complete(json!({"prompt": "<fim_prefix>12<fim_suffix>3<fim_middle>"}));
    let reply = complete(json!({"prompt": "12", "suffix": "3"}));
    assert_eq!((&reply["choices"][0]["text"], &reply["timings"]["prompt_n"]), (&json!("gap"), &json!(1)));
    let spelt_out = complete(json!({"prompt": "12", "suffix": "<fim_middle>"}));
    assert!(number(&spelt_out["usage"], "prompt_tokens") > number(&reply["usage"], "prompt_tokens") + 10.0);
    Server::start(serve(""))
        .post(TEXT_PATH, &json!({"prompt": "a", "suffix": "b"}))
        .fails(400, "suffix: this model has no");
}

#[test]
fn an_agents_tenth_turn_computes_only_its_new_tokens_though_titles_come_between() {
    let server = Server::start(serve("--chat-template-file examples/tools.jinja -c 1024"));
    let mut input = vec![json!({"role": "developer", "content": "7".repeat(300)})];
    let mut earlier_tokens = 0.0;
    for turn in 0..10 {
        input.push(json!({"role": "user", "content": format!("Step {turn}")}));
        let response = server.post(RESPONSES, &json!({"input": input, "max_output_tokens": 1})).json(200);
        assert!(number(&response["timings"], "cache_n") >= earlier_tokens, "turn {turn}: {response}");
        earlier_tokens = number(&response["usage"], "input_tokens");
        input.push(json!({"role": "assistant", "content": "Done"}));
        // Each of these fills most of the cache.
        let title = json!({"messages": [{"role": "user", "content": turn.to_string().repeat(900)}], "max_tokens": 1});
        server.post(CHAT, &title).json(200);
    }
}

#[test]
fn each_api_sorts_the_channels_of_gpt_oss_and_sets_its_effort() {
    let model = reciter(HARMONY_SCRIPT, HARMONY_TEMPLATE);
    let server = Server::start(emberline("serve --device cpu -t 1 --temp 0").arg(model.path()));
    for (path, list, effort, reasoning, answer) in [
        (
            CHAT,
            "messages",
            json!({"reasoning_effort": "xhigh"}),
            "/choices/0/message/reasoning_content",
            "/choices/0/message/content",
        ),
        (
            RESPONSES,
            "input",
            json!({"reasoning": {"effort": "high"}}),
            "/output/0/content/0/text",
            "/output/1/content/0/text",
        ),
        (
            MESSAGES,
            "messages",
            json!({"output_config": {"effort": "max"}, "max_tokens": 50}),
            "/content/0/thinking",
            "/content/1/text",
        ),
    ] {
        let ask = |text| server.post(path, &with(&effort, json!({list: [{"role": "user", "content": text}]})));
        let reply = ask("Hi").json(200);
        assert_eq!([texts([&reply], reasoning), texts([&reply], answer)], [["Dark."], ["At once."]], "{reply}");
        assert!(ask("effort?").text(400).contains("the effort is high"), "{path}");
    }
}
