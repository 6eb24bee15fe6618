use std::io::Write;
use std::process::Stdio;

use crate::support::*;

fn greedy(model: impl AsRef<std::ffi::OsStr>, tokens: usize) -> Call {
    on_cpu(&format!("run --temp 0 -n {tokens}")).flag("-m", model).flag("-p", PROMPT)
}

fn tokens_of(text: &str) -> Vec<u32> {
    ids(&emberline(&format!("tokenize {DENSE}")).flag("-p", text).json(), "tokens")
}

fn prompt_of(call: Call) -> Vec<u32> {
    ids(&call.flag("-n", "0").json(), "prompt_tokens")
}

#[test]
fn the_reply_goes_to_standard_output_and_all_else_to_standard_error() {
    let (stdout, stderr) = greedy(DENSE, COMPLETION_TOKENS).exits(0);
    assert_eq!(stdout, format!("{COMPLETION}\n"));
    assert!(stderr.contains("context of 4096 ") && stderr.contains("reply: 7 tokens at"), "{stderr}");
    assert!(!stderr.contains(['\r', '\x1b']), "a progress bar was drawn into a pipe: {stderr:?}");
}

#[test]
fn json_has_the_text_the_ids_and_the_reason() {
    let reply = greedy(DENSE, COMPLETION_TOKENS).json();
    assert_eq!(reply["text"], COMPLETION);
    assert_eq!(reply["finish_reason"], "length");
    assert_eq!(ids(&reply, "prompt_tokens"), tokens_of(PROMPT));
    assert_eq!([tokens_of(PROMPT), ids(&reply, "tokens")].concat(), tokens_of(&format!("{PROMPT}{COMPLETION}")));
}

#[test]
fn a_stop_string_may_span_tokens_and_held_text_is_not_lost() {
    let stopped = greedy(DENSE, 20).flag("--stop", "never").flag("--stop", "d 12").json();
    assert_eq!((&stopped["text"], &stopped["finish_reason"]), (&", an".into(), &"stop".into()));
    assert_eq!(greedy(DENSE, COMPLETION_TOKENS).flag("--stop", "cats and dogs").json()["text"], COMPLETION);
}

#[test]
fn an_end_of_turn_other_than_eos_ends_the_reply_unless_it_is_ignored() {
    let free = ids(&greedy(DENSE, 4).json(), "tokens");
    let model = dense_with_end_of_turn(free[1]);
    let ended = greedy(model.path(), 4).json();
    assert_eq!((&ended["text"], &ended["finish_reason"]), (&",".into(), &"stop".into()));
    assert_eq!(ids(&ended, "tokens"), free[..2]);

    let ignored = ids(&greedy(model.path(), 4).arg("--ignore-eos").json(), "tokens");
    assert!(ignored.len() == 4 && !ignored.contains(&free[1]), "{ignored:?}");
}

#[test]
fn a_seed_repeats_and_another_does_not() {
    let text = |seed| on_cpu(&format!("run {DENSE} -p The -n 24 --temp 1 --seed {seed}")).json()["text"].clone();
    assert_eq!(text(7), text(7));
    assert_ne!(text(7), text(8));
}

#[test]
fn each_sampling_flag_takes_effect() {
    let text =
        |flags: &str| on_cpu(&format!("run {DENSE} -n 24 --seed 1 {flags}")).flag("-p", PROMPT).json()["tokens"].take();
    let likeliest = text("--temp 0");
    for flags in ["--temp 2 --top-k 1", "--temp 2 --top-p 0", "--temp 2 --min-p 1"] {
        assert_eq!(text(flags), likeliest, "{flags}");
    }
    assert_ne!(text("--temp 2"), likeliest);
    for penalty in ["repeat", "presence", "frequency"] {
        assert_ne!(text(&format!("--temp 0 --{penalty}-penalty 2")), likeliest, "{penalty}");
    }
}

#[test]
fn a_models_own_sampling_is_the_default() {
    let model = dense_with_temperature(0.0);
    let call = on_cpu(&format!("run -n {COMPLETION_TOKENS}")).flag("-m", model.path()).flag("-p", PROMPT);
    assert_eq!(call.json()["text"], COMPLETION);
}

#[test]
fn a_warning_names_no_module() {
    let model = dense_with_temperature(-1.0);
    let (_, stderr) = on_cpu("run -n 1 -p The").flag("-m", model.path()).exits(0);
    assert!(stderr.lines().any(|line| line.starts_with("warning: ignoring a setting")), "{stderr}");
    assert!(!stderr.contains("emberline::"), "{stderr}");
}

#[test]
fn a_full_context_ends_the_reply_and_says_so() {
    let (stdout, stderr) = on_cpu(&format!("run {DENSE} -p The -c 16 --ignore-eos --json")).exits(0);
    let reply = serde_json::from_str(&stdout).unwrap();
    assert_eq!(ids(&reply, "prompt_tokens").len() + ids(&reply, "tokens").len(), 16);
    assert_eq!(reply["finish_reason"], "length");
    assert!(stderr.contains("context of 16"), "{stderr}");
}

#[test]
fn a_prompt_is_never_cut() {
    // A BOS, a space, and a token for each digit.
    let call = |digits| on_cpu(&format!("run {DENSE} -c 16 -p {}", "7".repeat(digits)));
    assert_eq!(ids(&call(14).json(), "prompt_tokens").len(), 16);
    call(15).fails(1, "17 tokens do not fit in a context of 16");
}

#[test]
fn the_prompt_comes_from_a_flag_a_file_or_a_pipe() {
    let call = || on_cpu(&format!("run {DENSE}"));
    for contents in ["- one\n", "\u{FEFF}- one\r\n"] {
        assert_eq!(prompt_of(call().flag("-f", file(contents).path())), tokens_of("- one"));
    }
    assert_eq!(prompt_of(call().pipe("two\n")), tokens_of("two"));
    assert_eq!(prompt_of(call().flag("-p", "- one").pipe("two\n")), tokens_of("- one\n\ntwo"));
    assert_eq!(prompt_of(call().flag("-p", "- one").pipe("")), tokens_of("- one"));
}

#[test]
fn a_file_follows_the_flags_text_and_a_dash_is_standard_input() {
    let call = |flags: &str| on_cpu(&format!("run {DENSE} {flags}"));
    assert_eq!(prompt_of(call("-p one").flag("-f", file("two\n").path())), tokens_of("one\n\ntwo"));
    assert_eq!(prompt_of(call("-p one").flag("-f", file("").path())), tokens_of("one"));
    assert_eq!(prompt_of(call("-f -").pipe("two\r\n")), tokens_of("two"));
    assert_eq!(prompt_of(call("-p one -f -").pipe("two\n")), tokens_of("one\n\ntwo"));
    call("-f -").pipe(b"\xFF").fails(1, "standard input");
}

/// As in `ls | while read name; do emberline run -f $name; done`, where the loop needs the rest of its input.
#[test]
fn a_command_that_is_given_a_file_leaves_standard_input_unread() {
    const NAMES: &str = "b.txt\nc.txt\n";
    let text = file("one two three four five six");
    for (call, flag) in [
        (on_cpu(&format!("run {DENSE} -n 0")), "-f"),
        (on_cpu(&format!("run {DENSE} -n 0 -p zero")), "-f"),
        (emberline(&format!("tokenize {DENSE} -p zero")), "-f"),
        (on_cpu(&format!("eval perplexity {DENSE} -c 4")), "-f"),
        (on_cpu(&format!("bench {DENSE} --prompt-tokens 2 -n 0 -r 1")), "--text"),
    ] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(NAMES.as_bytes()).unwrap();
        drop(writer);
        let mut call = call.flag(flag, text.path());
        call.command.stdin(reader.try_clone().unwrap());
        call.exits(0);
        assert_eq!(std::io::read_to_string(reader).unwrap(), NAMES);
    }
}

#[test]
fn a_note_says_what_a_pipe_added_to_the_flags_text() {
    let notes = |flags: &str, piped: &str| on_cpu(&format!("run {DENSE} -n 0 {flags}")).pipe(piped).exits(0).1;
    let added = notes("-p one", "b.txt\n\x1b[2J\n");
    assert!(added.contains(r#"added 10 B from standard input to the prompt, starting "b.txt\n\u{1b}[2J""#), "{added}");
    for (flags, piped) in [("-p one", ""), ("", "two"), ("-p one -f -", "two")] {
        assert!(!notes(flags, piped).contains("standard input"), "{flags}");
    }
}

#[test]
fn every_flag_that_names_a_text_takes_a_dash() {
    let text = std::fs::read_to_string(TEXT).unwrap();
    let score = || on_cpu(&format!("eval perplexity {DENSE} -c 16 --chunks 1"));
    assert_eq!(score().flag("-f", "-").pipe(&text).json(), score().flag("-f", TEXT).json());
    score().flag("-f", "-").pipe("Short").fails(1, "standard input: the text has");
    on_cpu(&format!("bench {DENSE} --text -")).pipe("").fails(1, "standard input");
    let folder = tempfile::tempdir().unwrap();
    let prepare = on_cpu(&format!("prepare {DENSE} --text -")).flag("-o", folder.path().join("out.gguf"));
    prepare.pipe("1234567").fails(2, "there are 8");
    let model = dense_with_template();
    let chat = emberline("template -f -").arg(model.path()).pipe(r#"[{"role": "user", "content": "Hi"}]"#);
    assert_eq!(chat.json()["prompt"], "<s>user: Hi</s>:");
}

#[test]
fn the_template_is_used_unless_the_run_is_raw() {
    let model = dense_with_template();
    let call = |flags: &str| on_cpu(&format!("run -p Hi {flags}")).flag("-m", model.path());
    assert_eq!(prompt_of(call("")), tokens_of("user: Hi</s>:"));
    assert_eq!(prompt_of(call("--raw")), tokens_of("Hi"));
    let steered = call("--system Rhyme --think on --template-var name=\"Bo\"");
    assert_eq!(prompt_of(steered), tokens_of("system: Rhyme</s>user: Hi</s>think, Bo:"));
    let other = file("Say {{ messages[0].content }}");
    assert_eq!(prompt_of(call("").flag("--chat-template-file", other.path())), tokens_of("Say Hi"));
}

#[test]
fn a_users_text_cannot_end_the_turn() {
    const EOS: u32 = 2;
    let model = dense_with_template();
    let prompt = prompt_of(on_cpu("run -p a</s>b").flag("-m", model.path()));
    assert_eq!(prompt.iter().filter(|&&token| token == EOS).count(), 1);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut call = on_cpu(&format!("run {DENSE} -p The --ignore-eos"));
    call.command.stdout(Stdio::from(writer));
    let (_, stderr) = call.exits(0);
    assert!(!stderr.contains("error") && !stderr.contains("reply:"), "{stderr}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error() {
    let mut call = greedy(DENSE, 2);
    call.command.stdout(std::fs::File::create("/dev/full").unwrap());
    call.fails(1, "standard output");
}
