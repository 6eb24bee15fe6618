//! One conversation with a model.

use std::path::Path;
use std::sync::Arc;

use super::history::History;
use super::job::{Goal, Job, Output};
use super::loaded::Loaded;
use super::progress::Progress;
use super::prompt::Prompt;
use super::reply::Reply;
use super::reply_options::ReplyOptions;
use super::saving;
use super::step::check_tokens;
use crate::kv::{Scope, Token};
use crate::text::Message;
use crate::{Cancel, Result};

/// One conversation with a [`Model`](crate::Model). Each call takes the whole of it, and computes only what the cache
/// lacks.
///
/// A model's sessions share the pages of one cache, so any number of them stay within its budget. They may run on any
/// threads, and share passes. Pages that the cache has no room for wait in RAM.
#[derive(Debug)]
pub struct Session {
    model: Arc<Loaded>,
    /// The latest prompt, then its reply so far.
    history: History,
    /// What `feed` last returned.
    logits: Vec<f32>,
}

impl Session {
    pub(super) fn new(model: Arc<Loaded>, scope: Scope) -> Self {
        Self { model, history: History::new(scope), logits: Vec::new() }
    }

    /// Asks for the model's next turn, through its chat template.
    ///
    /// Fails with [`Error::Template`](crate::Error::Template) if the model has none, or
    /// [`Error::ContextFull`](crate::Error::ContextFull) if the messages do not fit.
    pub fn chat(&mut self, messages: &[Message], options: &ReplyOptions) -> Result<Reply<'_>> {
        self.reply(Prompt::chat(&self.model.text, messages, options)?, options)
    }

    /// Writes the session's tokens to a file, with the keys and values that the cache holds for them, so that after
    /// [`Model::restore_session`](crate::Model::restore_session) a long text need not be read again. An earlier file is
    /// replaced whole or not at all. Other sessions wait meanwhile. Of a model with recurrent layers, only the tokens
    /// are written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        saving::save(&self.model, &self.history, path.as_ref())
    }

    pub(super) fn restore(model: Arc<Loaded>, path: &Path) -> Result<Self> {
        Ok(Self { history: saving::restore(&model, path)?, model, logits: Vec::new() })
    }

    /// Continues `text`, with no template. Control tokens that are spelt out in it become those tokens, so text that
    /// you do not trust belongs in [`chat`](Self::chat).
    ///
    /// Fails with [`Error::ContextFull`](crate::Error::ContextFull) if the text does not fit.
    pub fn complete(&mut self, text: &str, options: &ReplyOptions) -> Result<Reply<'_>> {
        self.reply(Prompt::raw(&self.model.text, text, options)?, options)
    }

    pub(crate) fn reply(&mut self, prompt: Prompt, options: &ReplyOptions) -> Result<Reply<'_>> {
        let tokens = prompt.tokens.iter().map(|&id| Token::exact(id)).collect();
        Reply::new(&self.model, &mut self.history, prompt, tokens, options)
    }

    /// Writes on from [`tokens`](Self::tokens), as plain text.
    pub fn resume(&mut self, options: &ReplyOptions) -> Result<Reply<'_>> {
        let prompt = Prompt::of_tokens(&self.model.text, self.history.ids().to_vec(), options)?;
        let tokens = self.history.tokens().to_vec();
        Reply::new(&self.model, &mut self.history, prompt, tokens, options)
    }

    /// The latest prompt, then all that has been written or fed since.
    pub fn tokens(&self) -> &[u32] {
        self.history.ids()
    }

    /// Keeps only the first `length` of [`tokens`](Self::tokens). Those need not be computed again while the cache
    /// holds them. A model with recurrent layers computes them again from its nearest checkpoint.
    pub fn rewind(&mut self, length: usize) {
        self.history.truncate(length);
    }

    /// Appends `tokens`, and returns the raw logits for the next one, indexed by token. With no `tokens`, it gives
    /// those that follow what the session holds. After an error the session holds what it did before.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        let held = self.history.ids().len();
        check_tokens(tokens, held, self.model.vocab_size, self.model.plan.context)?;
        // A single token is decoded, as a reply's would be.
        let is_sketched = tokens.len() == 1 && self.model.has_sketches;
        let all =
            self.history.tokens().iter().copied().chain(tokens.iter().map(|&id| Token { id, is_sketched })).collect();
        let mut sequence = self.history.replace(all, 0);
        sequence.prompt_length -= usize::from(tokens.len() == 1);
        if tokens.len() != 1 {
            // The last token is computed again for its logits, so that is where a caller who rewinds goes on from.
            sequence.checkpoints.push(sequence.tokens.len() - 1);
        }
        let (job, ticket) = Job::new(sequence, Goal::Logits, Cancel::new());
        self.model.scheduler.submit(job);
        loop {
            let Some(output) = ticket.take() else {
                self.model.wait(&ticket);
                continue;
            };
            match output.inspect_err(|_| self.history.truncate(held))? {
                Output::Prompt { done, total, .. } => (self.model.on_progress)(Progress::Prompt { done, total }),
                Output::Logits(logits) => {
                    self.history.mark_computed();
                    self.logits = logits;
                    return Ok(&self.logits);
                }
                Output::Token { .. } => unreachable!("a job for logits samples nothing"),
            }
        }
    }
}
