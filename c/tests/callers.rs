//! The header, and the library as C and Python call it.

use std::path::{Path, PathBuf};
use std::process::Command;

const HEADER: &str = "include/emberline.h";

#[test]
fn the_header_is_what_cbindgen_makes() {
    let config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let mut made = Vec::new();
    cbindgen::Builder::new().with_config(config).with_src("src/lib.rs").generate().unwrap().write(&mut made);
    let fresh = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emberline.h");
    std::fs::write(&fresh, &made).unwrap();
    let kept = std::fs::read_to_string(HEADER).unwrap_or_default().replace("\r\n", "\n");
    assert!(kept.as_bytes() == made, "copy {} to c/{HEADER}", fresh.display());
}

/// Cargo builds it beside this test.
fn library_folder() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().into()
}

/// Returns standard output and standard error.
#[track_caller]
fn run(command: &mut Command, status: i32) -> (String, String) {
    let output = command.env("HF_HUB_OFFLINE", "1").output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{out}{errors}");
    (out, errors)
}

#[test]
#[ignore = "needs Linux and a C compiler with LeakSanitizer: .ci/run runs it"]
fn the_c_example_chats_and_leaks_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (program, model) = (folder.path().join("chat"), folder.path().join("model"));
    std::fs::create_dir(&model).unwrap();
    for file in ["config.json", "model.safetensors", "tokenizer.json"] {
        std::fs::copy(Path::new("../tests/families/llama2").join(file), model.join(file)).unwrap();
    }
    std::fs::write(model.join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();

    let flags = "examples/chat.c -std=c11 -Wall -Wextra -Wpedantic -Werror -fanalyzer -fsanitize=leak -Iinclude";
    let mut compile = Command::new("cc");
    run(compile.args(flags.split(' ')).arg("-L").arg(library_folder()).args(["-lemberline_c", "-o"]).arg(&program), 0);
    let chat = |model: &Path, status| {
        run(Command::new(&program).arg(model).args(["Hello", "cpu"]).env("LD_LIBRARY_PATH", library_folder()), status)
    };
    let (reply, errors) = chat(&model, 0);
    assert!(reply.len() > 1 && reply.ends_with('\n') && errors.is_empty(), "{reply}{errors}");
    assert!(chat(&model.join("missing.gguf"), 1).1.contains("no such file"));
}

#[test]
#[ignore = "needs Python: .ci/run runs it"]
fn python_calls_it_through_ctypes() {
    let library = format!("{}emberline_c{}", std::env::consts::DLL_PREFIX, std::env::consts::DLL_SUFFIX);
    let mut python = Command::new("python3");
    run(
        python
            .arg("tests/from_python.py")
            .arg(library_folder().join(library))
            .arg("../models/yardstick/dense.Q4_0.gguf"),
        0,
    );
}
