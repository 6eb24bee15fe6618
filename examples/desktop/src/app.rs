//! A chat window that embeds Emberline.
//!
//!     cargo run --release -p emberline-desktop --example desktop -- [MODEL]

mod picker;
mod picture;

use std::sync::mpsc::{self, Receiver};
use std::task::{Context, Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use eframe::egui::{self, Button, CentralPanel, Key, Panel, ProgressBar, ScrollArea, TextEdit, Ui};
use emberline::{
    Activity, Cancel, Error, Event, FinishReason, Message, Model, OwnedReply, Progress, ReplyOptions, Role,
};

use self::picker::Picker;

fn main() -> eframe::Result {
    let viewport = egui::ViewportBuilder::default().with_inner_size([1000.0, 640.0]);
    let options = eframe::NativeOptions { viewport, ..Default::default() };
    eframe::run_native("Emberline", options, Box::new(|creation| Ok(Box::new(App::new(&creation.egui_ctx)))))
}

/// What is being done, and the share of it that is done.
type Step = (String, f32);

struct App {
    picker: Picker,
    loading: Option<JoinHandle<emberline::Result<Model>>>,
    model: Option<Model>,
    /// Of the load or the reply that is under way.
    busy: Option<Cancel>,
    reply: Option<OwnedReply>,
    steps: Option<Receiver<Step>>,
    progress: Option<Step>,
    status: Result<String, Error>,
    messages: Vec<Message>,
    draft: String,
    /// `Model::activity` waits for a pass, so it has a thread of its own.
    measuring: Option<JoinHandle<Activity>>,
    activity: Activity,
}

fn step(progress: Progress) -> Step {
    let (label, done, total) = match progress {
        Progress::Download { file, done, total, .. } => (format!("Downloading {file}"), done, total),
        Progress::Load { done, total, .. } => ("Loading the weights".into(), done, total),
        Progress::Prompt { done, total, .. } => ("Reading the prompt".into(), done as u64, total as u64),
        _ => ("Working".into(), 0, 1),
    };
    (label, done as f32 / total.max(1) as f32)
}

/// A thread's result, once it has one.
fn finished<T>(thread: &mut Option<JoinHandle<T>>) -> Option<T> {
    thread.take_if(|thread| thread.is_finished()).map(|thread| thread.join().expect("the thread has not panicked"))
}

impl App {
    fn new(window: &egui::Context) -> Self {
        window.set_theme(egui::Theme::Dark);
        Self {
            picker: Picker::new(std::env::args_os().nth(1).map(|name| name.to_string_lossy().into_owned())),
            loading: None,
            model: None,
            busy: None,
            reply: None,
            steps: None,
            progress: None,
            status: Ok("Pick a model, and load it.".into()),
            messages: Vec::new(),
            draft: String::new(),
            measuring: None,
            activity: Activity::default(),
        }
    }

    fn load(&mut self) {
        let ((sender, steps), old) = (mpsc::channel(), self.model.take());
        let builder = self.picker.builder().cancel(self.busy.insert(Cancel::new()).clone());
        self.steps = Some(steps);
        self.loading = Some(thread::spawn(move || {
            // The old model goes first, to make room.
            drop(old);
            builder.on_progress(move |progress| drop(sender.send(step(progress)))).load()
        }));
    }

    /// Takes in what has happened since the last frame.
    fn catch_up(&mut self) {
        if let Some(step) = self.steps.iter().flat_map(Receiver::try_iter).last() {
            self.progress = Some(step);
        }
        if let Some(loaded) = finished(&mut self.loading) {
            let outcome = loaded.map(|model| (self.model, self.status) = (Some(model), Ok("Ready.".into())));
            self.end(outcome);
        }
        if let Some(activity) = finished(&mut self.measuring).filter(|activity| activity.tokens > 0) {
            self.activity = activity;
        }
        let mut context = Context::from_waker(Waker::noop());
        while let Some(Poll::Ready(event)) = self.reply.as_mut().map(|reply| reply.poll_event(&mut context)) {
            match event.transpose() {
                Ok(Some(event)) => self.add(event),
                ended => self.end(ended.map(drop)),
            }
        }
    }

    fn end(&mut self, result: emberline::Result<()>) {
        (self.busy, self.reply, self.progress) = (None, None, None);
        match result {
            Ok(()) => {}
            Err(Error::Cancelled) => self.status = Ok("Stopped.".into()),
            Err(error) => self.status = Err(error),
        }
        // A question that got no answer goes back to its writer.
        if let Some(question) = self.messages.pop_if(|message| message.role == Role::User) {
            self.draft.insert_str(0, &question.content);
        }
    }

    fn add(&mut self, event: Event) {
        self.progress = None;
        if let (None, Some(model)) = (&self.measuring, self.model.clone()) {
            self.measuring = Some(thread::spawn(move || model.activity()));
        }
        if self.messages.last().is_none_or(|message| message.role == Role::User) {
            self.messages.push(Message::assistant(""));
        }
        match (event, self.messages.last_mut()) {
            (Event::Text(text), Some(answer)) => answer.content += &text,
            (Event::Reasoning(text), Some(answer)) => *answer.reasoning.get_or_insert_default() += &text,
            (Event::Done { reason: FinishReason::Length, .. }, _) => self.status = Ok("The context is full.".into()),
            (Event::Done { statistics, .. }, _) => {
                let (tokens, time) = (statistics.reply_tokens, statistics.prompt_time + statistics.decode_time);
                self.status = Ok(format!("{tokens} tokens in {:.1} s.", time.as_secs_f64()));
            }
            _ => {}
        }
    }

    fn show_loading(&mut self, ui: &mut Ui) {
        ui.horizontal_wrapped(|ui| {
            self.picker.show(ui);
            if ui.add_enabled(self.busy.is_none(), Button::new("Load")).clicked() {
                self.load();
                (self.activity, self.status) = (Activity::default(), Ok("Opening the model…".into()));
            }
        });
        match (&self.progress, &self.status) {
            (Some((label, share)), _) => ui.add(ProgressBar::new(*share).text(label)),
            (None, Ok(status)) => ui.label(status),
            (None, Err(error)) => ui.colored_label(ui.visuals().error_fg_color, error.to_string()),
        };
    }

    fn show_draft(&mut self, ui: &mut Ui) {
        ui.horizontal(|ui| {
            let width = ui.available_width() - 160.0;
            let field = ui.add(TextEdit::singleline(&mut self.draft).hint_text("Ask something").desired_width(width));
            let model = self.model.clone().filter(|_| self.busy.is_none() && !self.draft.trim().is_empty());
            let entered = field.lost_focus() && ui.input(|input| input.key_pressed(Key::Enter));
            if entered {
                field.request_focus();
            }
            if (ui.add_enabled(model.is_some(), Button::new("Send")).clicked() || entered)
                && let Some(model) = model
            {
                self.messages.push(Message::user(std::mem::take(&mut self.draft)));
                let options = ReplyOptions::default().with_cancel(self.busy.insert(Cancel::new()).clone());
                match model.session() {
                    Ok(session) => self.reply = Some(session.into_chat(self.messages.clone(), options)),
                    Err(error) => return self.end(Err(error)),
                }
                self.status = Ok("Writing…".into());
            }
            if ui.add_enabled(self.busy.is_some(), Button::new("Stop")).clicked() {
                self.busy.iter().for_each(Cancel::cancel);
            }
            if ui.add_enabled(self.busy.is_none(), Button::new("Clear")).clicked() {
                self.messages.clear();
            }
        });
    }

    fn show_messages(&self, ui: &mut Ui) {
        for message in &self.messages {
            ui.strong(if message.role == Role::User { "You" } else { "Model" });
            message.reasoning.iter().for_each(|reasoning| drop(ui.weak(reasoning)));
            ui.label(&message.content);
            ui.add_space(10.0);
        }
    }
}

impl eframe::App for App {
    fn ui(&mut self, ui: &mut Ui, _: &mut eframe::Frame) {
        self.catch_up();
        Panel::top("loading").show(ui, |ui| self.show_loading(ui));
        if let Some(model) = &self.model {
            Panel::right("picture").default_size(380.0).show(ui, |ui| picture::show(ui, model.plan(), &self.activity));
        }
        Panel::bottom("draft").show(ui, |ui| self.show_draft(ui));
        CentralPanel::default().show(ui, |ui| {
            ScrollArea::vertical().auto_shrink(false).stick_to_bottom(true).show(ui, |ui| self.show_messages(ui));
        });
        if self.busy.is_some() || self.measuring.is_some() {
            ui.ctx().request_repaint_after(Duration::from_millis(30));
        }
    }
}
