//! Results on standard output, all else on standard error. Unlike `println!`, nothing here panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;

use super::stderr_queue::Stderr;
use super::{Failure, Outcome};

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// From now on, standard error gets nothing but errors.
pub(super) fn be_quiet() {
    IS_QUIET.store(true, Ordering::Relaxed);
    log::set_max_level(log::LevelFilter::Error);
}

pub(super) fn is_quiet() -> bool {
    IS_QUIET.load(Ordering::Relaxed)
}

/// Writes to standard output at once.
pub(super) fn print(text: &str) -> Outcome {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Failure::OutputClosed,
        _ => Failure::Other(format!("standard output: {error}")),
    })
}

pub(super) fn print_json(value: &impl Serialize) -> Outcome {
    let line = serde_json::to_string(value).map_err(|error| Failure::Other(error.to_string()))?;
    print(&(line + "\n"))
}

/// Writes a line to standard error. If that fails there is nowhere left to say so.
pub(super) fn say(line: impl Display) {
    if !is_quiet() {
        let _ = Stderr.write_all(format!("{line}\n").as_bytes());
    }
}

pub(super) fn say_error(message: impl Display) {
    let _ = Stderr.write_all(format!("error: {message}\n").as_bytes());
}

/// Writes to standard error at once, and faintly where that is a terminal.
pub(super) fn murmur(text: &str) {
    if is_quiet() {
        return;
    }
    let is_styled = cfg!(unix) && io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let _ = if is_styled { write!(io::stderr(), "\x1b[2m{text}\x1b[0m") } else { write!(io::stderr(), "{text}") };
}

/// Labels and values in two columns.
#[derive(Default)]
pub(super) struct Table(Vec<(String, String)>);

impl Table {
    pub(super) fn row(&mut self, label: impl Into<String>, value: impl Display) {
        self.0.push((label.into(), value.to_string()));
    }

    pub(super) fn row_if(&mut self, label: &str, value: Option<impl Display>) {
        self.0.extend(value.map(|value| (label.into(), value.to_string())));
    }

    pub(super) fn print(&self, indent: &str) -> Outcome {
        let width = self.0.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
        print(&self.0.iter().map(|(label, value)| format!("{indent}{label:width$}  {value}\n")).collect::<String>())
    }
}

/// Prints rows of equal length, with each column aligned to the left.
pub(super) fn print_columns(rows: &[Vec<String>]) -> Outcome {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    print(&rows.iter().map(line).collect::<String>())
}

pub(super) fn speed(tokens_per_second: f64) -> String {
    format!("about {tokens_per_second:.1} tokens/s")
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub(super) fn bandwidth(bytes_per_second: f64) -> String {
    format!("{:.2} GB/s", bytes_per_second / 1e9)
}
