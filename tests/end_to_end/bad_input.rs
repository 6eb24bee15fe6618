use crate::support::*;

#[test]
fn a_value_out_of_range_is_wrong_usage() {
    let flags = "--temp -1, --temp nan, --top-k -2, --top-p 1.5, --min-p 2, --repeat-penalty 0, --seed x, -n -2, \
                 --presence-penalty inf, -c -1, -t 0, --hot-ratio 1.1, --hot-ratio nan, --threshold -0.1, \
                 --vram-budget lots, --ram-budget -1, --lanes bus, --quant q3, --think maybe, --template-var name";
    for flag in flags.split(", ") {
        let (_, value) = flag.split_once(' ').unwrap();
        emberline(&format!("run {DENSE} -p Hi {flag}")).fails(2, &format!("invalid value '{value}'"));
    }
    emberline(&format!("run {DENSE} -p Hi")).flag("--stop", "").fails(2, "--stop");
    emberline(&format!("plan {DENSE} --device cpu -t 100000")).fails(2, "threads");
    emberline(&format!("bench {DENSE} -r 0")).fails(2, "1 or more");
    emberline(&format!("bench {DENSE} -n 0 --prompt-tokens 0")).fails(2, "nothing to time");
    emberline(&format!("eval perplexity {DENSE} -f {TEXT} -c 2")).fails(2, "needs 3 tokens");
    emberline(&format!("eval perplexity {DENSE} -f {TEXT} --chunks 0")).fails(2, "1 or more");
}

#[test]
fn missing_and_clashing_arguments_are_wrong_usage() {
    for (words, cause) in [
        ("dance".into(), "dance"),
        ("plan".into(), "name a model"),
        ("run".into(), "-p TEXT"),
        (format!("tokenize {DENSE}"), "-p TEXT"),
        (format!("template {DENSE}"), "-f CHAT.json"),
        (format!("eval kl {DENSE}"), "--file"),
        (format!("plan {DENSE} -m {RELU}"), "cannot be used with"),
        (format!("run {DENSE} -p Hi --raw --system Rhyme"), "cannot be used with"),
        (format!("run {DENSE} -p Hi --raw --think on"), "cannot be used with"),
        (format!("run {RELU} -p Hi --exact --threshold 0.3"), "cannot be used with"),
    ] {
        emberline(&words).fails(2, cause);
    }
}

#[test]
fn every_command_has_help_with_an_example() {
    let replying = ["", "run", "chat", "serve", "completions"];
    let others = ["plan", "prepare", "bench", "eval perplexity", "eval kl", "tokenize", "template", "devices"];
    for command in replying.into_iter().chain(others) {
        let (help, _) = emberline(&format!("{command} --help")).exits(0);
        assert!(help.contains(&format!("\n  emberline {command}")), "{help}");
    }
}

#[test]
fn the_help_of_prepare_offers_no_flag_that_it_refuses() {
    let (help, _) = emberline("prepare --help").exits(0);
    for flag in ["--exact", "--threshold", "--adaptive-threshold", "--fetch"] {
        assert!(!help.contains(flag), "{help}");
    }
    assert!(help.contains("[default: 512]"), "{help}");
}

#[test]
fn a_model_that_cannot_run_is_refused_with_the_cause() {
    let bytes = std::fs::read(DENSE).unwrap();
    let run = || on_cpu("run -p Hi -n 4");
    run().flag("-m", "absent.gguf").fails(1, "absent.gguf: no such file");
    run().flag("-m", TEXT).fails(1, "GGUF");
    run().flag("-m", "src").fails(1, "config.json");
    run().flag("-m", dense_with_nan().path()).fails(1, "not finite");
    for length in [0, 1000, bytes.len() - 1000] {
        let cut = file(&bytes[..length]);
        run().flag("-m", cut.path()).fails(1, cut.path().to_str().unwrap());
    }
}

/// [`DENSE`], with the bytes that lie `skip` after the first `text` replaced.
fn dense_patched(text: &str, skip: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = std::fs::read(DENSE).unwrap();
    let at = bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len() + skip;
    bytes[at..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[test]
fn each_kind_of_bad_file_has_its_own_message() {
    // After a tensor's name come its number of dimensions (4 bytes), each of those (8), its type (4) and its offset.
    let (tensor, huge) = ("blk.0.attn_q.weight", (1u64 << 60).to_le_bytes());
    for (bytes, cause) in [
        (Vec::new(), "the file is empty"),
        (b"<!DOCTYPE html>\n<html>".into(), "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "git lfs pull"),
        (dense_patched("GGUF", 4, &huge), "past the end of the file"),
        (dense_patched("tokenizer.ggml.tokens", 8, &huge), "past the end of the file"),
        (dense_patched(tensor, 24, &huge), "truncated or damaged"),
        (dense_patched("llama.feed_forward_length", 4, &[32, 0]), "but the model needs"),
        (dense_patched(tensor, 20, &[35]), "TQ2_0 of tensor \"blk.0.attn_q.weight\" (supported: "),
        (dense_patched("general.architecture", 12, b"mamba"), "mamba"),
    ] {
        on_cpu("run -p Hi").arg(file(bytes).path()).fails(1, cause);
    }
}

#[test]
fn ollamas_blobs_open_by_path_unless_they_are_no_whole_model() {
    let store = tempfile::tempdir().unwrap();
    let [model, unfinished, other] =
        ["sha256-12ab", "sha256-34cd-partial", "sha256-56ef"].map(|it| store.path().join(it));
    for path in [&model, &unfinished] {
        std::fs::copy(DENSE, path).unwrap();
    }
    std::fs::write(&other, "{{ .Prompt }}").unwrap();
    let run = |path| on_cpu(&format!("run --temp 0 -n {COMPLETION_TOKENS}")).flag("-p", PROMPT).arg(path);
    assert_eq!(run(model).json()["text"], COMPLETION);
    run(unfinished).fails(1, "ollama pull");
    run(other).fails(1, "ollama show");
}

#[test]
fn a_prompt_file_reads_the_same_however_it_was_saved() {
    let prompt = |bytes: &[u8]| {
        ids(&on_cpu(&format!("run {DENSE} -n 0")).flag("-f", file(bytes).path()).json(), "prompt_tokens")
    };
    let (expected, windows) = (prompt("né\n\nb".as_bytes()), "\u{FEFF}né\r\n\r\nb\r\n");
    assert_eq!(prompt(windows.as_bytes()), expected);
    assert_eq!(prompt(&windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()), expected);
    assert_eq!(prompt("né\r\n\nb".as_bytes()).len(), expected.len() + 1);
}

#[test]
fn a_huge_prompt_is_refused_without_being_counted() {
    let run = |prompt: &tempfile::NamedTempFile| on_cpu(&format!("run {DENSE} -c 64")).flag("-f", prompt.path());
    let prompt = file("word ".repeat(1 << 20));
    run(&prompt).fails(1, "5242880 bytes make at least");
    prompt.as_file().set_len(33 << 20).unwrap();
    run(&prompt).fails(1, "over 32 MiB");
}

#[test]
#[cfg(feature = "hub")]
fn run_with_no_model_asks_for_the_default() {
    let cache = tempfile::tempdir().unwrap();
    let mut call = on_cpu("run -p Hi");
    call.command.env("HF_HUB_CACHE", cache.path());
    call.fails(1, "SmolLM2-360M-Instruct");
}

#[test]
fn a_text_that_cannot_be_read_is_refused_with_the_cause() {
    let (latin1, binary) = (file(b"caf\xE9 noir"), file(b"a\0b"));
    for (command, flag) in [("run", "-f"), ("tokenize", "-f"), ("eval perplexity", "-f"), ("bench", "--text")] {
        let call = || emberline(&format!("{command} {DENSE}"));
        call().flag(flag, "absent.txt").fails(1, "absent.txt");
        call().flag(flag, "src").fails(1, "src: ");
        call().flag(flag, latin1.path()).fails(1, "not valid UTF-8 at byte 3");
        call().flag(flag, binary.path()).fails(1, "binary");
    }
    on_cpu(&format!("run {DENSE}")).pipe(b"caf\xE9").fails(1, "standard input");
    on_cpu(&format!("bench {DENSE}")).flag("--text", file("").path()).fails(1, "empty");
    on_cpu(&format!("eval perplexity {DENSE} -c 64")).flag("-f", file("123").path()).fails(1, "5 of the 64 tokens");
}

#[test]
fn chat_flags_are_not_dropped_silently() {
    let call = || on_cpu(&format!("run {DENSE} -p Hi"));
    call().flag("--system", "Rhyme").fails(1, "no chat template");
    call().flag("--chat-template-file", file("{% for").path()).fails(1, "chat template");
}

#[test]
fn what_the_machine_lacks_is_an_error() {
    on_cpu(&format!("plan {DENSE} --ram-budget 1MiB")).fails(1, "--ram-budget");
    on_cpu(&format!("run {DENSE} -p Hi -c 1000000000000000")).fails(1, "RAM");
    on_cpu(&format!("bench {DENSE} --depth {}", usize::MAX)).fails(1, "RAM");
    emberline(&format!("plan {DENSE} --device no-such-adapter")).fails(1, "no-such-adapter");
}

#[test]
#[cfg(target_os = "linux")]
fn a_model_that_shrinks_during_its_load_is_an_error() {
    use std::io::Write;

    let (model, folder) = (file(std::fs::read(DENSE).unwrap()), tempfile::tempdir().unwrap());
    let pipe = folder.path().join("template");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let call = on_cpu("run -p Hi").arg(model.path()).flag("--chat-template-file", &pipe);
    // The template is read after the model's header and before its weights, and opening the pipe waits for that.
    let shrinker = std::thread::spawn(move || {
        let mut template = std::fs::File::options().write(true).open(pipe).unwrap();
        model.as_file().set_len(1 << 16).unwrap();
        template.write_all(TEMPLATE.as_bytes()).unwrap();
    });
    call.fails(1, "became shorter");
    shrinker.join().unwrap();
}
