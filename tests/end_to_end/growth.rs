//! With no `-c`, the context grows to the model's trained length.

use serde_json::{Value, json};

use crate::client::*;
use crate::reciter::{TRAINED_CONTEXT, reciter};
#[cfg(target_os = "linux")]
use crate::serve_models::APIS;
use crate::support::*;

const SCRIPT: &str = "One· two· three· four· five· six";
const TEXT_OF_SCRIPT: &str = "One two three four five six";
const TEMPLATE: &str = "{% for message in messages %}{{ message.content }}{% endfor %}";

#[test]
fn the_server_grows_for_a_reply_or_a_prompt_and_keeps_its_conversations() {
    let model = reciter(SCRIPT, TEMPLATE);
    let start = |flags| Server::start(emberline(&format!("serve --device cpu --temp 0 {flags}")).arg(model.path()));
    let request = |tokens: usize| json!({"prompt": vec![100; tokens]});
    let server = start("");
    assert_eq!(server.send("GET /v1/models", "", "").json(200)["data"][0]["max_model_len"], TRAINED_CONTEXT);
    for (tokens, cached, context) in [(4093, 0, 7168), (7200, 4093, TRAINED_CONTEXT)] {
        let reply: Value = server.post(TEXT_PATH, &request(tokens)).json(200);
        assert_eq!(reply["choices"][0]["text"], TEXT_OF_SCRIPT);
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], cached);
        assert!(server.logged("the context has grown").contains(&format!("context of {context} ")));
    }
    server.post(TEXT_PATH, &request(TRAINED_CONTEXT + 1)).fails(400, "8193 tokens > 8192 maximum");
    start("-c 4096").post(TEXT_PATH, &request(4097)).fails(400, "a larger -c");
}

/// Sixteen clients of three APIs, of whom a third leave, through rounds that each change the model and grow its context.
#[test]
#[cfg(target_os = "linux")]
fn changes_of_model_and_growth_lose_no_reply_and_keep_no_memory() {
    let models = [SCRIPT, "Blue"].map(|script| reciter(script, TEMPLATE));
    let server = Server::start(
        emberline("serve --device cpu -t 2 --temp 0 --alias one").arg(models[0].path()).arg(models[1].path()),
    );
    let other = models[1].path().file_name().unwrap().to_str().unwrap();
    let ask = |client: usize, model: &str, expected: &str| {
        let (path, pointer) = APIS[client / 3 % 3];
        let messages = json!([{"role": "user", "content": "7".repeat(if client == 7 { 4100 } else { 20 + client })}]);
        let request = json!({"model": model, "messages": messages, "input": messages});
        if client.is_multiple_of(3) {
            assert_eq!(server.post(path, &with(&request, json!({"stream": true, "ignore_eos": true}))).status, 200);
        } else {
            assert_eq!(server.post(path, &request).json(200).pointer(pointer).unwrap(), expected);
        }
    };
    let resident_kibibytes = [(); 3].map(|()| {
        std::thread::scope(|scope| {
            for client in 0..16 {
                scope.spawn(move || ask(client, "one", TEXT_OF_SCRIPT));
            }
        });
        server.logged("the context has grown");
        ask(1, other, "Blue");
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
        status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap().parse::<i64>().unwrap()
    });
    // A round fills over 4 MiB of pages, and as much swap space.
    assert!(resident_kibibytes[2] - resident_kibibytes[1] < 4 << 10, "{resident_kibibytes:?}");
}

#[test]
fn run_starts_with_room_for_its_prompt() {
    let (model, prompt) = (reciter(SCRIPT, TEMPLATE), file("7".repeat(4200)));
    let run =
        |flags| emberline(&format!("run --device cpu --temp 0 {flags}")).arg(model.path()).flag("-f", prompt.path());
    let (stdout, stderr) = run("").exits(0);
    assert!(
        stdout.contains(TEXT_OF_SCRIPT) && stderr.contains("context of 5120 ") && !stderr.contains("grown"),
        "{stderr}"
    );
    run("-c 4096").fails(1, "do not fit in a context of 4096");
}
