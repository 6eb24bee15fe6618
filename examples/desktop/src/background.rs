//! Runs the calls that wait, such as a load, off the window's thread. A reply needs none of this.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::task::Wake;
use std::thread;

use eframe::egui;
use emberline::{Activity, Model, Progress};

pub enum News {
    /// What is being done, and the share of it that is done.
    Progress(String, f32),
    Loaded(emberline::Result<Model>),
    Activity(Activity),
}

pub struct Background {
    pub news: Sender<News>,
    pub window: egui::Context,
}

impl Background {
    pub fn run(self: &Arc<Self>, work: impl FnOnce() -> News + Send + 'static) {
        let background = self.clone();
        thread::spawn(move || background.send(work()));
    }

    pub fn report(&self, progress: Progress) {
        let (label, done, total) = match progress {
            Progress::Download { file, done, total, .. } => (format!("Downloading {file}"), done, total),
            Progress::Load { done, total, .. } => ("Loading the weights".into(), done, total),
            Progress::Prompt { done, total, .. } => ("Reading the prompt".into(), done as u64, total as u64),
            _ => return,
        };
        self.send(News::Progress(label, done as f32 / total.max(1) as f32));
    }

    fn send(&self, news: News) {
        // Fails only once the window has closed.
        let _ = self.news.send(news);
        self.window.request_repaint();
    }
}

/// A reply wakes the window when it has more to show.
impl Wake for Background {
    fn wake(self: Arc<Self>) {
        self.window.request_repaint();
    }
}
