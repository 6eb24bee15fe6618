//! Text from files and from a pipe.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use clap::{Args, ValueHint};
use indicatif::HumanBytes;

use super::{Failure, Outcome, output};
use crate::text::{Tokenizer, decode_text_file};

/// Far past any test set, but an end to an endless pipe.
const MAX_BYTES: u64 = 256 << 20;

/// Millions of tokens, so past any context.
pub(super) const MAX_PROMPT_BYTES: u64 = 32 << 20;

/// What messages call piped input.
pub(super) const PIPE: &str = "standard input";

/// The file that a shell redirects from to give a command no input.
const NO_INPUT: &str = if cfg!(windows) { "NUL" } else { "/dev/null" };

/// How much of the piped text a note quotes.
const SHOWN_CHARACTERS: usize = 40;

/// How long a pipe may stay open before the wait is explained.
const PATIENCE: Duration = Duration::from_secs(3);

/// Where a flag such as `-f` takes its text from. `-` names standard input.
#[derive(Clone)]
pub(super) enum TextFile {
    Path(PathBuf),
    StandardInput,
}

impl From<OsString> for TextFile {
    fn from(argument: OsString) -> Self {
        if argument == "-" { Self::StandardInput } else { Self::Path(argument.into()) }
    }
}

impl TextFile {
    pub(super) fn path(&self) -> Option<&Path> {
        match self {
            Self::Path(path) => Some(path),
            Self::StandardInput => None,
        }
    }

    /// What messages call the file.
    pub(super) fn name(&self) -> &Path {
        self.path().unwrap_or(Path::new(PIPE))
    }

    /// The text exactly as it is.
    pub(super) fn read(&self) -> Outcome<String> {
        self.read_within(MAX_BYTES)
    }

    /// The text as its writer meant it, on whatever system they saved it.
    pub(super) fn read_prompt(&self) -> Outcome<String> {
        self.read_within(MAX_PROMPT_BYTES).map(with_unix_line_ends)
    }

    fn read_within(&self, limit: u64) -> Outcome<String> {
        if let Self::Path(path) = self {
            return read_file_within(path, limit);
        }
        if io::stdin().is_terminal() {
            let key = if cfg!(windows) { "Ctrl-Z and Enter" } else { "Ctrl-D" };
            output::say(format_args!("note: type the text, and end it with {key}"));
        }
        read(io::stdin(), self.name(), limit)
    }
}

#[derive(Args)]
pub(super) struct TextSource {
    /// The text
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// A file that holds the text, in UTF-8 or UTF-16, or - for standard input. It follows any -p, after a blank line
    #[arg(short, long, value_hint = ValueHint::FilePath)]
    file: Option<TextFile>,
}

impl TextSource {
    pub(super) fn has_prompt(&self) -> bool {
        self.prompt.is_some()
    }

    /// This source, with `prompt` as its `-p` text if one is given.
    pub(super) fn after(&self, prompt: Option<String>) -> Self {
        Self { prompt: prompt.or_else(|| self.prompt.clone()), file: self.file.clone() }
    }

    /// The text of `-p` and `-f` exactly as it is, or with neither what is piped in.
    pub(super) fn read(&self) -> Outcome<String> {
        let rest = match (&self.file, &self.prompt) {
            (Some(file), _) => Some(file.read()?),
            (None, Some(_)) => None,
            (None, None) => read_pipe_within(MAX_BYTES)?,
        };
        self.followed_by(rest)
    }

    /// The prompt of `-p`, followed by that of `-f`. Only with no `-f` is a pipe read unasked.
    pub(super) fn read_prompt(&self) -> Outcome<String> {
        if let Some(file) = &self.file {
            return self.followed_by(Some(drop_last_newline(file.read_prompt()?)));
        }
        let piped = read_prompt_pipe()?.map(drop_last_newline);
        if let Some(piped) = &piped
            && self.prompt.is_some()
            && !piped.is_empty()
        {
            output::say(format_args!(
                "note: added {} from {PIPE} to the prompt, starting {:?}; to leave it out, add `< {NO_INPUT}`",
                HumanBytes(piped.len() as u64),
                piped.chars().take(SHOWN_CHARACTERS).collect::<String>(),
            ));
        }
        self.followed_by(piped)
    }

    /// The text of `-p` and then `rest`, with a blank line between them if both hold something.
    fn followed_by(&self, rest: Option<String>) -> Outcome<String> {
        match (self.prompt.clone(), rest) {
            (Some(first), Some(rest)) if first.is_empty() || rest.is_empty() => Ok(first + &rest),
            (Some(first), Some(rest)) => Ok(format!("{first}\n\n{rest}")),
            (Some(text), None) | (None, Some(text)) => Ok(text),
            (None, None) => {
                Err(Failure::Usage("there is no text: give it with -p TEXT or -f FILE, or pipe it in".into()))
            }
        }
    }
}

/// As [`TextFile::read_prompt`], for a name that cannot stand for standard input.
pub(super) fn read_prompt_file(path: &Path) -> Outcome<String> {
    read_file_within(path, MAX_PROMPT_BYTES).map(with_unix_line_ends)
}

/// What is piped in, if anything.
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
            output::say(format_args!(
                "note: waiting for {PIPE} to end; if nothing is to be piped in, add `< {NO_INPUT}`"
            ));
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
