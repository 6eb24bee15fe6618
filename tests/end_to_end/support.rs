//! Runs the binary, and makes altered copies of a model.

use std::ffi::OsStr;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::NamedTempFile;

// Tests run in the crate's root.
pub const DENSE: &str = "models/yardstick/dense.Q4_0.gguf";
pub const K_QUANT: &str = "models/yardstick/dense.Q4_K_M.gguf";
pub const RELU: &str = "models/yardstick/relu.Q4_0.powerinfer.gguf";
pub const TEXT: &str = "src/tools/bench.txt";

/// A prompt, and the start of what `llama-completion --temp 0` writes after it with [`DENSE`].
pub const PROMPT: &str = "Question: Tom has 12 apples";
pub const COMPLETION: &str = ", and 12 cats";
pub const COMPLETION_TOKENS: usize = 7;

pub const TEMPLATE: &str = "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\
                            {{ eos_token }}{% endfor %}{% if enable_thinking %}think, {% endif %}{{ name }}:";

/// One run of the binary.
pub struct Call {
    pub command: Command,
    input: Option<Vec<u8>>,
}

/// `words` are split at spaces.
pub fn emberline(words: &str) -> Call {
    let mut command = Command::new(env!("CARGO_BIN_EXE_emberline"));
    command.args(words.split_whitespace()).env("HF_HUB_OFFLINE", "1").env_remove("RUST_LOG");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Call { command, input: None }
}

/// Tests run side by side, so each takes few threads.
pub fn on_cpu(words: &str) -> Call {
    emberline(&format!("{words} --device cpu -t 2"))
}

impl Call {
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn flag(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.arg(name).arg(value)
    }

    pub fn pipe(mut self, input: impl AsRef<[u8]>) -> Self {
        self.command.stdin(Stdio::piped());
        self.input = Some(input.as_ref().to_vec());
        self
    }

    /// Checks the exit status, and returns standard output and standard error.
    #[track_caller]
    pub fn exits(mut self, status: i32) -> (String, String) {
        let mut child = self.command.spawn().unwrap();
        if let Some(input) = &self.input {
            child.stdin.take().unwrap().write_all(input).unwrap();
        }
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{:?}\n{stderr}", self.command);
        (stdout, stderr)
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.arg("--json").exits(0).0).unwrap()
    }

    /// Checks for one message, which holds `cause`, and no result.
    #[track_caller]
    pub fn fails(self, status: i32, cause: &str) {
        let (stdout, stderr) = self.exits(status);
        assert_eq!(stdout, "");
        assert_eq!(stderr.lines().filter(|line| line.starts_with("error: ")).count(), 1, "{stderr}");
        assert!(stderr.contains(cause), "no {cause:?} in: {stderr}");
    }
}

#[track_caller]
pub fn number(json: &Value, field: &str) -> f64 {
    json[field].as_f64().unwrap_or_else(|| panic!("no number {field:?} in {json}"))
}

#[track_caller]
pub fn ids(json: &Value, field: &str) -> Vec<u32> {
    serde_json::from_value(json[field].clone()).unwrap()
}

#[track_caller]
pub fn assert_near(json: &Value, field: &str, expected: f64, share: f64) {
    let found = number(json, field);
    assert!((found / expected - 1.0).abs() <= share, "{field} is {found}, not {expected}");
}

#[cfg(unix)]
pub fn signal(child: &std::process::Child, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).status().unwrap().success());
}

pub fn file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    file
}

/// [`DENSE`] with one more key, whose value is of a GGUF type.
fn dense_with(key: &str, type_id: u32, value: &[u8]) -> NamedTempFile {
    const KEY_COUNT: usize = 16;
    const FIRST_KEY: usize = 24;
    let mut added = [string(key), type_id.to_le_bytes().into(), value.into()].concat();
    // A second key, of one byte, keeps the tensors aligned.
    let padding = "x".repeat(32 - (added.len() + 8 + 4 + 1) % 32);
    added.extend([string(&padding), vec![0; 4 + 1]].concat());
    let mut bytes = std::fs::read(DENSE).unwrap();
    bytes[KEY_COUNT] += 2;
    bytes.splice(FIRST_KEY..FIRST_KEY, added);
    file(bytes)
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

pub fn dense_with_template() -> NamedTempFile {
    dense_with("tokenizer.chat_template", 8, &string(TEMPLATE))
}

pub fn dense_with_end_of_turn(token: u32) -> NamedTempFile {
    dense_with("tokenizer.ggml.eot_token_id", 4, &token.to_le_bytes())
}

pub fn dense_with_temperature(temperature: f32) -> NamedTempFile {
    dense_with("general.sampling.temp", 6, &temperature.to_le_bytes())
}

/// [`DENSE`] with NaN all over its last tensors.
pub fn dense_with_nan() -> NamedTempFile {
    let mut bytes = std::fs::read(DENSE).unwrap();
    bytes.iter_mut().rev().take(100_000).for_each(|byte| *byte = 0xFF);
    file(bytes)
}
