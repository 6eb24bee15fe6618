//! The sampler chain: all that decides a reply's next token, beside its logits.

use super::reply_options::ReplyOptions;
use super::step::Engine;
use crate::kv::Token;
use crate::runner::Scores;
use crate::text::{Constraint, Logprobs, Sampler, TextModel, TextStream};
use crate::{Cancel, Result};

#[derive(Debug)]
pub(super) struct Sampled {
    pub token: Token,
    pub logprobs: Option<Logprobs>,
    /// Whether the constraint allows nothing after it.
    pub completes: bool,
    /// Whether the reply's reader may stop at it, by a stop string or at the end of its one call.
    pub may_be_last: bool,
}

#[derive(Debug)]
pub(super) struct Generation {
    sampler: Sampler,
    constraint: Option<Constraint>,
    ignore_eos: bool,
    /// The tokens that cannot come next, as far as they are known.
    banned: Vec<u32>,
    bias: Vec<(u32, f32)>,
    /// `[vocab_size]`, if there is a bias.
    biased: Vec<f32>,
    top_logprobs: Option<usize>,
    /// How many more tokens may be written.
    room: usize,
    /// Finds the stop strings as the reader will, if there are any and the model guesses ahead.
    pub stops: Option<TextStream>,
    /// Whether the reader stops after one call.
    pub single_call: bool,
}

impl Generation {
    /// `sampler` has seen the prompt.
    pub(super) fn new(
        sampler: Sampler,
        constraint: Option<Constraint>,
        options: &ReplyOptions,
        room: usize,
        text: &TextModel,
    ) -> Self {
        let mut generation = Self {
            sampler,
            constraint,
            ignore_eos: options.ignore_eos,
            banned: Vec::new(),
            bias: options.extras.logit_bias.clone(),
            biased: Vec::new(),
            top_logprobs: options.logprobs,
            room,
            stops: None,
            single_call: false,
        };
        generation.reset_bans(text);
        generation
    }

    pub(super) fn is_over(&self) -> bool {
        self.room == 0
    }

    /// The most tokens that may still be written.
    pub(super) fn room(&self) -> usize {
        self.room
    }

    pub(super) fn top_k_suffices(&self) -> bool {
        self.bias.is_empty()
            && self.top_logprobs.is_none()
            && !self.constraint.as_ref().is_some_and(Constraint::expects_refusals)
            && self.sampler.top_k_suffices(&self.banned)
    }

    /// Chooses the token that follows one of the outputs of the engine's runner.
    pub(super) fn choose(
        &mut self,
        engine: &mut Engine,
        output: usize,
        text: &TextModel,
        cancel: &Cancel,
    ) -> Result<Sampled> {
        // What the sampler needs may have changed since the pass began, with the guesses that it has accepted.
        if !self.top_k_suffices() {
            engine.runner.need_all_logits(output)?;
        }
        let mut token = self.sample(engine.runner.scores(output))?;
        let mut is_first_refusal = true;
        while let Some(constraint) = &mut self.constraint
            && !constraint.accept(text, token)?
        {
            cancel.check()?;
            self.banned.push(token);
            if std::mem::take(&mut is_first_refusal) {
                constraint.ban(text, engine.runner.config().vocab_size, &mut self.banned)?;
            }
            if !self.top_k_suffices() {
                engine.runner.need_all_logits(output)?;
            }
            token = self.sample(engine.runner.scores(output))?;
        }
        self.sampler.observe(token);
        self.reset_bans(text);

        let (ends_turn, completes) =
            (text.tokenizer.ends_reply(token), self.constraint.as_ref().is_some_and(Constraint::is_complete));
        self.room = if ends_turn || completes { 0 } else { self.room - 1 };
        let top = self.top_logprobs.filter(|_| !ends_turn);
        let meets_stop = self.stops.as_mut().is_some_and(|stream| match text.tokenizer.token_bytes(token) {
            [] => stream.push_control(text.tokenizer.spelling(token)).1,
            bytes => stream.push(bytes).1,
        });
        // Every format's call ends with a marker, a bracket or a tag.
        let closes =
            || text.marker(token).is_some() || text.tokenizer.spelling(token).iter().any(|byte| b"}]>".contains(byte));
        Ok(Sampled {
            may_be_last: meets_stop || (self.single_call && closes()),
            token: Token { id: token, is_sketched: engine.has_sketches() },
            logprobs: top.map(|top| Logprobs::new(engine.runner.scores(output).logits, token, top)),
            completes,
        })
    }

    fn reset_bans(&mut self, text: &TextModel) {
        self.banned.clear();
        if self.ignore_eos {
            self.banned.extend(text.tokenizer.end_tokens());
        }
    }

    fn sample(&mut self, scores: Scores) -> Result<u32> {
        if self.bias.is_empty() {
            return scores.sample(&mut self.sampler, &self.banned);
        }
        scores.logits.clone_into(&mut self.biased);
        for &(token, bias) in &self.bias {
            self.biased[token as usize] += bias;
        }
        self.sampler.sample(&self.biased, &self.banned)
    }
}
