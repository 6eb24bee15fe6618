//! A chat window that embeds Emberline.
//!
//!     cargo run --release -p emberline-desktop --example desktop -- [MODEL]

mod background;
mod picker;
mod picture;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::task::{Context, Poll, Waker};

use eframe::egui::{self, Button, CentralPanel, Key, Panel, ProgressBar, ScrollArea, TextEdit, Ui};
use emberline::{Activity, Cancel, Error, Event, FinishReason, Message, Model, OwnedReply, ReplyOptions, Role};

use self::background::{Background, News};
use self::picker::Picker;

fn main() -> eframe::Result {
    let viewport = egui::ViewportBuilder::default().with_inner_size([1000.0, 640.0]);
    let options = eframe::NativeOptions { viewport, ..Default::default() };
    eframe::run_native("Emberline", options, Box::new(|creation| Ok(Box::new(App::new(&creation.egui_ctx)))))
}

struct App {
    background: Arc<Background>,
    news: Receiver<News>,
    picker: Picker,
    model: Option<Model>,
    /// Of the load or the reply that is under way.
    busy: Option<Cancel>,
    reply: Option<OwnedReply>,
    progress: Option<(String, f32)>,
    status: Result<String, Error>,
    messages: Vec<Message>,
    draft: String,
    activity: Activity,
}

impl App {
    fn new(window: &egui::Context) -> Self {
        window.set_theme(egui::Theme::Dark);
        let (sender, news) = mpsc::channel();
        Self {
            background: Arc::new(Background { news: sender, window: window.clone() }),
            news,
            picker: Picker::new(std::env::args_os().nth(1).map(|name| name.to_string_lossy().into_owned())),
            model: None,
            busy: None,
            reply: None,
            progress: None,
            status: Ok("Pick a model, and load it.".into()),
            messages: Vec::new(),
            draft: String::new(),
            activity: Activity::default(),
        }
    }

    fn load(&mut self) {
        let (old, background, cancel) =
            (self.model.take(), self.background.clone(), self.busy.insert(Cancel::new()).clone());
        let builder = self.picker.builder().cancel(cancel).on_progress(move |progress| background.report(progress));
        self.background.run(move || {
            // The old model goes first, to make room.
            drop(old);
            News::Loaded(builder.load())
        });
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Progress(label, share) => self.progress = Some((label, share)).filter(|_| self.busy.is_some()),
            News::Loaded(Ok(model)) => {
                (self.model, self.status) = (Some(model), Ok("Ready.".into()));
                self.end(Ok(()));
            }
            News::Loaded(Err(error)) => self.end(Err(error)),
            News::Activity(activity) if activity.tokens > 0 => self.activity = activity,
            News::Activity(_) => {}
        }
    }

    fn read_reply(&mut self) {
        let waker = Waker::from(self.background.clone());
        while let Some(Poll::Ready(event)) =
            self.reply.as_mut().map(|reply| reply.poll_event(&mut Context::from_waker(&waker)))
        {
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
        if let Some(model) = self.model.clone() {
            self.background.run(move || News::Activity(model.activity()));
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
        while let Ok(news) = self.news.try_recv() {
            self.hear(news);
        }
        self.read_reply();
        Panel::top("loading").show(ui, |ui| self.show_loading(ui));
        if let Some(model) = &self.model {
            Panel::right("picture").default_size(380.0).show(ui, |ui| picture::show(ui, model.plan(), &self.activity));
        }
        Panel::bottom("draft").show(ui, |ui| self.show_draft(ui));
        CentralPanel::default().show(ui, |ui| {
            ScrollArea::vertical().auto_shrink(false).stick_to_bottom(true).show(ui, |ui| self.show_messages(ui));
        });
    }
}
