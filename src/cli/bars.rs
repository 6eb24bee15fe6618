//! Progress bars on standard error, drawn only when it is a terminal.

use std::sync::{Arc, Mutex, PoisonError};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};

use super::{output, stderr_queue};
use crate::engine::{OnProgress, Progress};

const BYTES: &str = "{prefix} [{wide_bar}] {bytes}/{total_bytes}, {eta} left";
const TOKENS: &str = "{prefix} [{wide_bar}] {human_pos}/{human_len} tokens, {eta} left";
const QUESTIONS: &str = "{prefix} [{wide_bar}] {human_pos}/{human_len} questions, {eta} left";

/// One bar at a time. It is cleared when its step ends, when another starts, or when the last clone is dropped.
#[derive(Clone, Default)]
pub(super) struct Bars(Arc<Mutex<Option<ProgressBar>>>);

impl Bars {
    pub(super) fn on_progress(&self) -> OnProgress {
        let bars = self.clone();
        Arc::new(move |progress| match progress {
            Progress::Download { file, done, total } => {
                // A download may take long enough to need a word in a log too.
                if bars.show(file, BYTES, done, total).is_some_and(|started| started.is_hidden()) {
                    output::say(format_args!("downloading {file} ({})", HumanBytes(total)));
                }
            }
            Progress::Load { done, total } => drop(bars.show("loading", BYTES, done, total)),
            Progress::Prompt { done, total } => bars.tokens("reading the prompt", done, total),
        })
    }

    pub(super) fn tokens(&self, label: &str, done: usize, total: usize) {
        self.show(label, TOKENS, done as u64, total as u64);
    }

    /// For steps that take long enough to need a line in a log too, after each tenth of them.
    pub(super) fn steps(&self, label: &str, unit: &str, done: usize, total: usize) {
        self.show(
            label,
            &format!("{{prefix}} [{{wide_bar}}] {{pos}}/{{len}} {unit}, {{eta}} left"),
            done as u64,
            total as u64,
        );
        let hidden = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone().filter(ProgressBar::is_hidden);
        if let Some(bar) = hidden.filter(|_| done > 0 && done.is_multiple_of(total.div_ceil(10))) {
            let left = HumanDuration(bar.elapsed().mul_f64((total - done) as f64 / done as f64));
            output::say(format_args!("{label}: {done}/{total} {unit}, {left} left"));
        }
    }

    pub(super) fn questions(&self, done: usize, total: usize) {
        self.show("answering", QUESTIONS, done as u64, total as u64);
    }

    /// Hides the bar while `write` runs.
    pub(super) fn aside<T>(&self, write: impl FnOnce() -> T) -> T {
        let bar = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        match bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    /// Makes way for other output.
    pub(super) fn clear(&self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    /// Returns the bar if this call started it.
    fn show(&self, label: &str, template: &str, done: u64, total: u64) -> Option<ProgressBar> {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bar) = current.as_ref().filter(|bar| done < total && bar.prefix() == label) {
            bar.set_position(done);
            return None;
        }
        *current = None;
        if done < total {
            let style = ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("=> ");
            // A bar writes to the terminal itself, and so may wait for it.
            let bar = if stderr_queue::is_started() || output::is_quiet() {
                ProgressBar::hidden()
            } else {
                ProgressBar::new(total)
            };
            bar.set_length(total);
            let bar = bar.with_style(style).with_prefix(label.to_owned()).with_position(done);
            bar.tick();
            *current = Some(bar);
        }
        current.clone()
    }
}
