//! Runs the model on other threads, so that the window never waits for it.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use eframe::egui;
use emberline::{Activity, Cancel, Event, Message, Model, ModelBuilder, Progress, ReplyOptions};

pub enum News {
    /// What is being done, and the share of it that is done.
    Progress(String, f32),
    Loaded(Model),
    Event(Event, Activity),
    /// The load or the reply is over.
    Ended(emberline::Result<()>),
}

#[derive(Clone)]
pub struct Worker {
    news: Sender<News>,
    window: egui::Context,
}

impl Worker {
    pub fn new(window: egui::Context) -> (Self, Receiver<News>) {
        let (news, receiver) = mpsc::channel();
        (Self { news, window }, receiver)
    }

    /// Frees the `old` model first, to make room.
    pub fn load(&self, builder: ModelBuilder, old: Option<Model>) -> Cancel {
        self.start(move |worker, cancel| {
            drop(old);
            let reporter = worker.clone();
            let model = builder.cancel(cancel).on_progress(move |progress| reporter.report(progress)).load()?;
            worker.send(News::Loaded(model));
            Ok(())
        })
    }

    pub fn reply(&self, model: Model, messages: Vec<Message>) -> Cancel {
        self.start(move |worker, cancel| {
            let mut options = ReplyOptions::default();
            options.cancel = Some(cancel);
            for event in model.session()?.chat(&messages, &options)? {
                worker.send(News::Event(event?, model.activity()));
            }
            Ok(())
        })
    }

    fn start(&self, work: impl FnOnce(&Self, Cancel) -> emberline::Result<()> + Send + 'static) -> Cancel {
        let (worker, cancel) = (self.clone(), Cancel::new());
        let switch = cancel.clone();
        thread::spawn(move || worker.send(News::Ended(work(&worker, cancel))));
        switch
    }

    fn report(&self, progress: Progress) {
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
