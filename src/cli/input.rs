//! Text from files and from a pipe.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use clap::Args;

use super::{Failure, Outcome, output};
use crate::text::{Tokenizer, decode_text_file};

/// Far past any test set, but an end to an endless pipe.
const MAX_BYTES: u64 = 256 << 20;

/// Millions of tokens, so past any context.
pub(super) const MAX_PROMPT_BYTES: u64 = 32 << 20;

/// What messages call piped input.
pub(super) const PIPE: &str = "standard input";

/// How long a pipe may stay open before the wait is explained.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Args)]
pub(super) struct TextSource {
    /// The text
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "file")]
    pub prompt: Option<String>,

    /// A file that holds the text, in UTF-8 or UTF-16
    #[arg(short, long)]
    pub file: Option<PathBuf>,
}

impl TextSource {
    pub(super) fn missing() -> Failure {
        Failure::Usage("there is no text: give it with -p TEXT or -f FILE, or pipe it in".into())
    }
}

/// The text exactly as it is.
pub(super) fn read_file(path: &Path) -> Outcome<String> {
    read_file_within(path, MAX_BYTES)
}

/// What is piped in, if anything, exactly as it is.
pub(super) fn read_pipe() -> Outcome<Option<String>> {
    read_pipe_within(MAX_BYTES)
}

/// The text as its writer meant it, on whatever system they saved it.
pub(super) fn read_prompt_file(path: &Path) -> Outcome<String> {
    read_file_within(path, MAX_PROMPT_BYTES).map(with_unix_line_ends)
}

pub(super) fn read_prompt_pipe() -> Outcome<Option<String>> {
    Ok(read_pipe_within(MAX_PROMPT_BYTES)?.map(with_unix_line_ends))
}

/// Where line ends are mixed, as in a diff, the differences are part of the text.
fn with_unix_line_ends(text: String) -> String {
    if text.matches("\r\n").count() == text.matches('\n').count() { text.replace("\r\n", "\n") } else { text }
}

fn read_file_within(path: &Path, limit: u64) -> Outcome<String> {
    let file = File::open(path).map_err(|error| Failure::in_file(path, error))?;
    if file.metadata().is_ok_and(|metadata| metadata.len() > limit) {
        return Err(too_long(path, limit));
    }
    read(file, path, limit)
}

fn read_pipe_within(limit: u64) -> Outcome<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    // A script may pass on a pipe that nobody writes to or closes, which would look like a hang.
    let (finished, waiting) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if waiting.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            output::say("note: waiting for standard input to end; if nothing is to be piped in, add `< /dev/null`");
        }
    });
    let text = read(io::stdin(), Path::new(PIPE), limit);
    drop(finished);
    Ok(Some(text?).filter(|text| !text.is_empty()))
}

pub(super) fn read(source: impl Read, name: &Path, limit: u64) -> Outcome<String> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes).map_err(|error| Failure::in_file(name, error))?;
    if bytes.len() as u64 > limit {
        return Err(too_long(name, limit));
    }
    decode_text_file(&bytes).map_err(|error| Failure::in_file(name, error))
}

fn too_long(name: &Path, limit: u64) -> Failure {
    Failure::in_file(name, format_args!("the text is over {} MiB: shorten it", limit >> 20))
}

/// Editors and `echo` end a text with a newline that is no part of it.
pub(super) fn drop_last_newline(mut text: String) -> String {
    let kept = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text);
    text.truncate(kept.len());
    text
}

/// Refuses a huge prompt that cannot fit, without the seconds that counting its tokens would take.
pub(super) fn check_length(prompt: &str, tokenizer: &Tokenizer, context: usize) -> Outcome {
    let refusal = tokenizer.surely_too_long(prompt.len(), &[prompt], context);
    refusal.map_or(Ok(()), |refusal| Err(Failure::Other(format!("{refusal} with -c"))))
}
