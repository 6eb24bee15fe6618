use serde_json::Value;

use crate::support::*;

const TURNS: &str = "{% for message in messages %}{{ message.role }}:{{ message.content }}\n{% endfor %}assistant:";

/// The replies, and standard error.
fn chat(flags: &str, input: &str) -> (Vec<Value>, String) {
    let template = file(TURNS);
    let call = on_cpu(&format!("chat {DENSE} --json {flags}")).flag("--chat-template-file", template.path());
    let (stdout, stderr) = call.pipe(input).exits(0);
    (stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), stderr)
}

#[test]
fn the_second_turn_of_a_long_chat_computes_only_its_new_tokens() {
    let notes = file("7".repeat(2000));
    let (replies, _) = chat("--temp 0 -n 4", &format!("/read {}\nHow many?\nWhy?\n", notes.path().display()));
    let held = [ids(&replies[0], "prompt_tokens"), ids(&replies[0], "tokens")].concat();
    assert!(held.len() > 2000 && ids(&replies[1], "prompt_tokens").starts_with(&held));
    // A reply's last token is chosen, and never fed.
    assert_eq!(number(&replies[1], "cached_tokens"), held.len() as f64 - 1.0);
}

#[test]
fn commands_clear_the_conversation_and_write_a_reply_again() {
    let (replies, _) = chat("--seed 1 --temp 2 -n 12", "Hi\r\n\r\nMore\n/regen\n/clear\nHi\n/exit\nUnread\n");
    let prompts: Vec<_> = replies.iter().map(|reply| ids(reply, "prompt_tokens")).collect();
    assert_eq!((prompts.len(), &prompts[1], &prompts[0]), (4, &prompts[2], &prompts[3]));
    assert!(prompts[1].len() > prompts[0].len() && replies[1]["text"] != replies[2]["text"]);
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_says_so() {
    let (replies, stderr) = chat("--temp 0 -n 4 -c 128 --system 55555", &"How many?\n".repeat(8));
    assert!(stderr.contains("the context of 128 is full, so the oldest"), "{stderr}");
    let system = ids(&replies[0], "prompt_tokens")[..10].to_vec();
    assert_eq!(replies.len(), 8);
    for reply in &replies {
        assert!(ids(reply, "prompt_tokens").starts_with(&system) && ids(reply, "tokens").len() == 4, "{reply}");
    }
}

#[test]
fn a_saved_conversation_goes_on_where_it_stopped() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my chat.json").display().to_string();
    let (whole, _) = chat("--temp 0 -n 4", &format!("/system 55555\nHi\n/save {path}\n/save {path}\nMore\n"));
    let (again, _) = chat("--temp 0 -n 4", &format!("/load \"{path}\"\nMore\n"));
    assert_eq!(again[0]["prompt_tokens"], whole[1]["prompt_tokens"]);

    for text in ["Notes", r#"{"version": 1, "messages": [], "notes": "Mine"}"#] {
        let (model, notes) = (dense_with_template(), file(text));
        let save = format!("/save {}\n", notes.path().display());
        on_cpu("chat").flag("-m", model.path()).pipe(save).fails(1, "left alone");
        assert_eq!(std::fs::read_to_string(notes.path()).unwrap(), text);
    }
}

#[test]
fn turns_that_the_context_has_no_room_for_are_still_saved() {
    let folder = tempfile::tempdir().unwrap();
    let (path, question) = (folder.path().join("chat.json"), "7".repeat(40));
    let (_, log) = chat("-n 1 -c 100", &format!("{}/save {}\n", format!("{question}\n").repeat(3), path.display()));
    assert!(log.contains("dropped"), "{log}");
    assert_eq!(std::fs::read_to_string(path).unwrap().matches(&question).count(), 3);
}

#[test]
fn a_conversation_of_version_1_opens_whole() {
    let (replies, _) = chat("-n 1", "/load tests/saved/chat.v1.json\nWhy?\n");
    let text = "system:Be brief.\nuser:How many?\nassistant:Twelve.\nuser:Why?\nassistant:";
    let expected = emberline(&format!("tokenize {DENSE} --no-bos")).flag("-p", text).json();
    assert!(ids(&replies[0], "prompt_tokens").ends_with(&ids(&expected, "tokens")));
}

#[test]
fn set_changes_the_replies_that_follow() {
    let input = "Hi\n/set parameter num_predict 2\n/set temperature 0\nHi\n/set\n/?\n";
    let (replies, stderr) = chat("--ignore-eos -n 5", input);
    assert_eq!([0, 1].map(|index| ids(&replies[index], "tokens").len()), [5, 2]);
    assert!(stderr.contains("temperature        0\n") && stderr.contains("/save FILE"), "{stderr}");
}

#[test]
#[cfg(target_os = "linux")]
fn lines_that_are_typed_during_a_reply_are_all_answered() {
    let model = dense_with_template();
    let (binary, model) = (env!("CARGO_BIN_EXE_emberline"), model.path().display());
    let chat = format!("'{binary}' chat '{model}' --device cpu -t 2 -n 20 --ignore-eos --no-history --json");
    // util-linux's `script` gives the chat a terminal.
    let mut call = emberline("");
    call.command = std::process::Command::new("timeout");
    call.command.args(["60", "script", "-qec", &chat, "/dev/null"]).env("TERM", "xterm");
    call.command.stdout(std::process::Stdio::piped());
    let (screen, _) = call.pipe("One\nTwo\nThree\n/exit\n").exits(0);
    assert_eq!(screen.matches("finish_reason").count(), 3, "{screen}");
}

#[test]
fn a_script_stops_at_its_first_fault() {
    let model = dense_with_template();
    let call = |input: &str| on_cpu("chat -c 32").flag("-m", model.path()).pipe(input);
    call("/read absent.txt\nHi\n").fails(1, "absent.txt");
    call("/claer\nHi\n").fails(2, "/help");
    call(&"7".repeat(40)).fails(1, "context of 32");
    on_cpu(&format!("chat {DENSE}")).fails(1, "--chat-template-file");
}

#[test]
#[cfg(unix)]
fn ctrl_c_stops_the_reply_and_keeps_the_conversation() {
    use std::io::{BufRead, BufReader, Read, Write};

    let model = dense_with_template();
    let mut call = on_cpu("chat --ignore-eos").flag("-m", model.path()).pipe("");
    let mut child = call.command.spawn().unwrap();
    let (mut stdin, mut stdout) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    stdin.write_all(b"Hi\n").unwrap();
    stdout.read_exact(&mut [0]).unwrap();
    signal(&child, "INT");
    assert!(log.find(|line| line.contains("stopped") || line.contains("reply:")).unwrap().contains("so far is kept"));
    // Only a conversation that holds a turn has one to drop.
    stdin.write_all(format!("{}\n", "7".repeat(3500)).as_bytes()).unwrap();
    assert!(log.next().unwrap().contains("the oldest turn was dropped"));
    child.kill().unwrap();
    child.wait().unwrap();
}

#[test]
fn completions_name_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let (script, _) = emberline(&format!("completions {shell}")).exits(0);
        assert!(script.contains("serve") && script.contains("vram-budget"), "{shell}");
    }
}
