//! `run --batch`.

use serde_json::{Value, json};

use crate::support::*;

fn answers(flags: &str, lines: impl AsRef<[u8]>, status: i32) -> Vec<Value> {
    let lines = file(lines);
    let call = on_cpu(&format!("run {DENSE} --temp 0 -n {COMPLETION_TOKENS} {flags}")).flag("--batch", lines.path());
    call.exits(status).0.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn results_keep_their_order_and_are_those_of_single_runs() {
    // The first prompt is the last to be done.
    let prompts = ["7 ".repeat(300), PROMPT.into(), "Question: How".into()];
    let lines: String = prompts.iter().map(|prompt| format!("{}\n", json!({"id": prompt, "prompt": prompt}))).collect();
    let results = answers("", &lines, 0);
    assert_eq!(results.len(), prompts.len());
    for (prompt, result) in prompts.iter().zip(&results) {
        let alone = on_cpu(&format!("run {DENSE} --temp 0 -n {COMPLETION_TOKENS}")).arg(prompt).json();
        assert_eq!((&result["id"], &result["tokens"]), (&json!(prompt), &alone["tokens"]));
    }
}

#[test]
fn a_bad_line_gets_an_error_and_the_rest_go_on() {
    let good = json!(PROMPT);
    let lines = format!("\u{feff}{good}\r\n\r\nplain\r\n{{\"promt\": \"x\"}}\r\n\"{}\"\r\n{good}", "7".repeat(100));
    let results = answers("-c 64", lines, 1);
    assert_eq!(results.iter().map(|it| number(it, "line") as usize).collect::<Vec<_>>(), [1, 3, 4, 5, 6]);
    assert_eq!([&results[0]["text"], &results[4]["text"]], [COMPLETION; 2]);
    for (result, cause) in results[1..].iter().zip(["not JSON", "promt", "context of 64"]) {
        assert!(result["error"].as_str().unwrap().contains(cause), "{result}");
    }
    on_cpu(&format!("run {DENSE} --batch -")).pipe("\n").fails(1, "no prompts");
}

#[test]
fn a_schema_holds_every_reply() {
    let results = answers(r#"--json-schema {"enum":[42]}"#, "\"One\"\n\"Two\"\n", 0);
    assert_eq!(results.iter().map(|it| it["text"].as_str().unwrap().trim()).collect::<Vec<_>>(), ["42"; 2]);
}

#[test]
fn a_line_keeps_its_id_as_written_and_may_have_openais_parts() {
    let message = json!({"role": "user", "content": [{"type": "text", "text": PROMPT}]});
    let line = format!(r#"{{"id": 12345678901234567890123, "messages": [{message}]}}"#);
    let (result, _) = on_cpu(&format!("run {DENSE} --temp 0 -n {COMPLETION_TOKENS} --batch -")).pipe(line).exits(0);
    assert!(result.starts_with(r#"{"line":1,"id":12345678901234567890123,"#), "{result}");
    assert_eq!(serde_json::from_str::<Value>(&result).unwrap()["text"], COMPLETION);
}

#[test]
fn a_fault_of_the_whole_batch_is_reported_once() {
    on_cpu(&format!("run {DENSE} --batch -")).pipe("[\n\"One\",\n\"Two\"\n]").fails(1, "a line of its own");
    on_cpu(&format!("run {DENSE} --batch - --system Hi")).pipe("\"One\"").fails(1, "no chat template");
}
