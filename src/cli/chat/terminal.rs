//! Reads messages, with editing and history, and turns Ctrl-C into a cancel.

use std::io::{self, BufRead, IsTerminal};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::Cancel;
use crate::cli::{Failure, Outcome, input, output};

const HISTORY_LINES: usize = 1000;
/// What shells give a program that Ctrl-C ends.
const INTERRUPTED: i32 = 130;

/// Of the reply that is being written.
static CANCEL: Mutex<Option<Cancel>> = Mutex::new(None);

pub(super) struct Terminal {
    /// `None` for piped input.
    editor: Option<DefaultEditor>,
    history: Option<PathBuf>,
}

/// While it lives, Ctrl-C cancels.
pub(super) struct Watch {
    pub cancel: Cancel,
}

impl Terminal {
    pub(super) fn open(keeps_history: bool) -> Outcome<Self> {
        let is_interactive = io::stdin().is_terminal();
        ctrlc::set_handler(move || match &*CANCEL.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(cancel) => cancel.cancel(),
            // The editor reads Ctrl-C as a key, so this one came just too late for a reply.
            None if is_interactive => {}
            None => std::process::exit(INTERRUPTED),
        })
        .map_err(unusable)?;
        if !is_interactive {
            return Ok(Self { editor: None, history: None });
        }
        let config = Config::builder().max_history_size(HISTORY_LINES).map_err(unusable)?;
        let mut editor = DefaultEditor::with_config(config.behavior(Behavior::PreferTerm).build()).map_err(unusable)?;
        let folder = dirs::data_local_dir().filter(|_| keeps_history).map(|folder| folder.join("emberline"));
        // A chat can do without its history.
        let history = folder.filter(|it| std::fs::create_dir_all(it).is_ok()).map(|folder| folder.join("history"));
        history.iter().for_each(|file| drop(editor.load_history(file)));
        Ok(Self { editor: Some(editor), history })
    }

    pub(super) fn is_interactive(&self) -> bool {
        self.editor.is_some()
    }

    /// `None` at the end of the input.
    pub(super) fn read(&mut self) -> Outcome<Option<String>> {
        let mut message = String::new();
        loop {
            let line = match &mut self.editor {
                Some(editor) => editor.readline(if message.is_empty() { "> " } else { ". " }),
                None => Ok(read_piped_line()?).and_then(|line| line.ok_or(ReadlineError::Eof)),
            };
            match line {
                Ok(line) if line.ends_with('\\') => message.extend([&line[..line.len() - 1], "\n"]),
                Ok(line) => break message += &line,
                Err(ReadlineError::Interrupted) => {
                    message.clear();
                    output::say("note: Ctrl-D or /exit leaves");
                }
                Err(ReadlineError::Eof) => return Ok(Some(message).filter(|message| !message.is_empty())),
                Err(error) => return Err(unusable(error)),
            }
        }
        if let Some(editor) = &mut self.editor {
            drop(editor.add_history_entry(&message));
            self.history.iter().for_each(|file| drop(editor.append_history(file)));
        }
        Ok(Some(message))
    }

    pub(super) fn watch(&self) -> Watch {
        Watch { cancel: CANCEL.lock().unwrap_or_else(PoisonError::into_inner).insert(Cancel::new()).clone() }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        CANCEL.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

/// One line at a time, since the program that writes them may wait for each reply.
fn read_piped_line() -> Outcome<Option<String>> {
    let mut line = Vec::new();
    let mut piped = io::Read::take(io::stdin().lock(), input::MAX_PROMPT_BYTES + 1);
    piped.read_until(b'\n', &mut line).map_err(unusable)?;
    if line.starts_with(b"\xFF\xFE") || line.starts_with(b"\xFE\xFF") {
        return Err(Failure::in_file(input::PIPE.as_ref(), "the text is UTF-16: pipe it in as UTF-8"));
    }
    let text = input::read(&line[..], input::PIPE.as_ref(), input::MAX_PROMPT_BYTES)?;
    Ok((!line.is_empty()).then(|| input::drop_last_newline(text)))
}

fn unusable(error: impl std::fmt::Display) -> Failure {
    Failure::Other(format!("the terminal cannot be read: {error}"))
}
