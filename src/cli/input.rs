//! Text from files and from a pipe.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use clap::Args;

use super::{Failure, Outcome, output};
use crate::text::decode_text_file;

/// Far past any context or test set, but an end to an endless pipe.
const MAX_BYTES: usize = 256 << 20;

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

pub(super) fn read_file(path: &Path) -> Outcome<String> {
    read(File::open(path).map_err(|error| Failure::in_file(path, error))?, path)
}

/// What is piped in, if anything.
pub(super) fn read_pipe() -> Outcome<Option<String>> {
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
    let text = read(io::stdin(), Path::new("standard input"));
    drop(finished);
    Ok(Some(text?).filter(|text| !text.is_empty()))
}

fn read(source: impl Read, name: &Path) -> Outcome<String> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|error| Failure::in_file(name, error))?;
    if bytes.len() > MAX_BYTES {
        return Err(Failure::in_file(name, format_args!("the text is over {} MiB: shorten it", MAX_BYTES >> 20)));
    }
    decode_text_file(&bytes).map_err(|error| Failure::in_file(name, error))
}

/// Editors and `echo` end a text with a newline that is no part of it.
pub(super) fn drop_last_newline(mut text: String) -> String {
    let kept = text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text);
    text.truncate(kept.len());
    text
}
