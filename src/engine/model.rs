//! A loaded model, shared by its sessions.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::activity::Activity;
use super::growth::Growth;
use super::info::ModelInfo;
use super::loaded::Loaded;
use super::placement::Plan;
use super::progress::OnProgress;
use super::prompt::Prompt;
use super::reply_options::ReplyOptions;
use super::session::Session;
use super::step::Engine;
use crate::Result;
use crate::kv::Scope;
use crate::model::Weights;
use crate::text::{Encode, Message, Sampling, TextModel};

/// A loaded model. Clones share it, and its memory is freed when the last clone or session is dropped.
#[derive(Clone)]
pub struct Model {
    loaded: Arc<Loaded>,
}

impl Model {
    /// The `weights` are those that the engine was loaded from.
    pub(crate) fn new(
        engine: Engine,
        growth: Option<Growth>,
        weights: &Weights,
        text: TextModel,
        on_progress: OnProgress,
    ) -> Result<Self> {
        Ok(Self { loaded: Arc::new(Loaded::new(engine, growth, weights, text, on_progress)?) })
    }

    pub(crate) fn text(&self) -> &TextModel {
        &self.loaded.text
    }

    /// The length of a row of logits.
    pub(crate) fn vocabulary(&self) -> usize {
        self.loaded.vocab_size
    }

    /// A session that shares cached pages only with those of the same scope.
    pub(crate) fn session_in(&self, scope: Scope) -> Session {
        Session::new(self.loaded.clone(), scope)
    }

    /// What went where.
    pub fn plan(&self) -> &Plan {
        &self.loaded.plan
    }

    /// What the model is, and what it can do.
    pub fn info(&self) -> &ModelInfo {
        &self.loaded.info
    }

    /// How many tokens [`Session::chat`] would make of these messages, with the tools and the template's own text.
    pub fn count_tokens(&self, messages: &[Message], options: &ReplyOptions) -> Result<usize> {
        Ok(Prompt::chat(&self.loaded.text, messages, options)?.tokens.len())
    }

    /// The tokens of `text`, as [`Session::complete`] reads it: after a BOS if the model wants one, and with control
    /// tokens that are spelt out turned into those tokens.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.loaded.text.tokenizer.encode(text, Encode { add_bos: true, parse_special: true })
    }

    /// What a token shows, which may be part of a character. A control token, or an unknown one, shows nothing.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.loaded.text.tokenizer.token_bytes(token)
    }

    /// Starts a conversation.
    pub fn session(&self) -> Result<Session> {
        Ok(self.session_in(Scope::Common))
    }

    /// Goes on from a file that [`Session::save`] wrote. The session shares its cached pages with no other.
    ///
    /// Fails with [`Error::InvalidInput`](crate::Error::InvalidInput) if the file is damaged or belongs to another
    /// model, and with [`Error::ContextFull`](crate::Error::ContextFull) if its tokens do not fit. A cache that was
    /// saved under other settings, such as another back end or cache type, is computed again when it is needed.
    pub fn restore_session(&self, path: impl AsRef<Path>) -> Result<Session> {
        Session::restore(self.loaded.clone(), path.as_ref())
    }

    /// The sampling that the model's files recommend, over the defaults: a start for settings of your own.
    pub fn sampling(&self) -> Sampling {
        self.loaded.text.sampling.clone()
    }

    /// What the tokens that were decoded since the last call ran and read, in all sessions.
    ///
    /// It waits for the pass that is under way.
    pub fn activity(&self) -> Activity {
        Activity::new(self.loaded.scheduler.inspect(|engine| engine.runner.take_traffic()))
    }

    /// Fails with [`Error::Device`](crate::Error::Device) once the GPU is lost. It waits for the pass that is under way.
    pub fn check_device(&self) -> Result<()> {
        self.loaded.scheduler.inspect(|engine| engine.runner.check_device())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.loaded.fmt(formatter)
    }
}
