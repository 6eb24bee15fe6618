//! One conversation with a model.

use super::{Model, Progress, Reply, ReplyOptions};
use crate::text::{ChatTemplate, Encode, Message, TemplateOptions, Tokenizer};
use crate::{Error, Result};

/// One conversation with a [`Model`]. Each call takes the whole of it, and computes only what the cache lacks.
///
/// A model's sessions share one cache, so any number of them stay within its budget. They may run on any threads, and
/// take turns token by token. But each turn recomputes what another session has displaced, so replies are much faster
/// one after another than side by side.
#[derive(Debug)]
pub struct Session {
    pub(super) model: Model,
    /// The latest prompt, then its reply so far.
    pub(super) tokens: Vec<u32>,
    /// What `feed` last returned.
    logits: Vec<f32>,
}

impl Session {
    pub(super) fn new(model: Model) -> Self {
        Self { model, tokens: Vec::new(), logits: Vec::new() }
    }

    /// Asks for the model's next turn, through its chat template.
    ///
    /// Fails with [`Error::Template`] if the model has none, or [`Error::ContextFull`] if the messages do not fit.
    pub fn chat(&mut self, messages: &[Message], options: &ReplyOptions) -> Result<Reply<'_>> {
        let text = &self.model.shared.text;
        let Some(template) = &text.template else {
            return Err(Error::Template("this model has none: give it plain text with `Session::complete`".into()));
        };
        let prompt = Prompt::chat(&text.tokenizer, template, messages, &TemplateOptions::default())?;
        self.reply(&prompt, options)
    }

    /// Continues `text`, with no template. Control tokens that are spelt out in it become those tokens, so text that
    /// you do not trust belongs in [`chat`](Self::chat).
    ///
    /// Fails with [`Error::ContextFull`] if the text does not fit.
    pub fn complete(&mut self, text: &str, options: &ReplyOptions) -> Result<Reply<'_>> {
        self.reply(&Prompt::raw(&self.model.shared.text.tokenizer, text)?, options)
    }

    pub(crate) fn reply(&mut self, prompt: &Prompt, options: &ReplyOptions) -> Result<Reply<'_>> {
        prompt.check(self.model.shared.plan.context)?;
        Reply::new(self, prompt, options)
    }

    /// Writes on from [`tokens`](Self::tokens), as plain text.
    pub fn resume(&mut self, options: &ReplyOptions) -> Result<Reply<'_>> {
        self.reply(&Prompt { tokens: self.tokens.clone(), drop_leading_space: false }, options)
    }

    /// The latest prompt, then all that has been written or fed since.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Keeps only the first `length` of [`tokens`](Self::tokens). Those need not be computed again.
    pub fn rewind(&mut self, length: usize) {
        self.tokens.truncate(length);
    }

    /// Appends `tokens`, and returns the raw logits for the next one, indexed by token. With no `tokens`, it gives
    /// those that follow what the session holds. After an error the session holds what it did before.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        let (model, held) = (&self.model.shared, self.tokens.len());
        self.tokens.extend_from_slice(tokens);
        let fed = model.compute(|network| {
            // A single token is decoded, as a reply's would be.
            network.mark_prompt(if tokens.len() == 1 { held } else { self.tokens.len() });
            let fresh = network.keep_prefix(&self.tokens);
            network.append(fresh, false, &mut |done, total| {
                (model.on_progress)(Progress::Prompt { done, total });
                Ok(())
            })?;
            network.logits().clone_into(&mut self.logits);
            Ok(())
        });
        fed.inspect_err(|_| self.tokens.truncate(held)).map(|()| &self.logits[..])
    }
}

/// What a reply follows.
pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    /// Whether a space at the start of the reply is only the tokenizer's.
    pub(super) drop_leading_space: bool,
}

impl Prompt {
    pub(crate) fn chat(
        tokenizer: &Tokenizer,
        template: &ChatTemplate,
        messages: &[Message],
        options: &TemplateOptions,
    ) -> Result<Self> {
        let tokens = template.encode(tokenizer, messages, options)?;
        Ok(Self { tokens, drop_leading_space: tokenizer.adds_leading_space() })
    }

    pub(crate) fn raw(tokenizer: &Tokenizer, text: &str) -> Result<Self> {
        let tokens = tokenizer.encode(text, Encode { add_bos: true, parse_special: true })?;
        Ok(Self { tokens, drop_leading_space: false })
    }

    pub(crate) fn check(&self, context: usize) -> Result<()> {
        match self.tokens.len() {
            0 => Err(Error::InvalidInput("the prompt is empty: give the model some text to follow".into())),
            needed if needed > context => Err(Error::ContextFull { needed, context }),
            _ => Ok(()),
        }
    }
}
