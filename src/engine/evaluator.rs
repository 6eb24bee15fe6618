//! An engine that is driven directly, for the commands that measure a model.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::batch_room::BatchRoom;
use super::sequence::Sequence;
use super::step::{Admission, Engine, check_tokens};
use crate::Result;
use crate::kv::{Scope, Token};
use crate::plan::{MAX_SEGMENTS, Summary};
use crate::runner::{CaptureRequest, Hardware, Runner, Scores, Traffic};
use crate::text::Sampler;

pub(crate) struct Evaluator {
    engine: Engine,
    sequences: Vec<Sequence>,
    /// The index of the sequence that the methods for one act on.
    current: usize,
    prompt_length: usize,
}

impl Evaluator {
    pub(crate) fn new(engine: Engine) -> Self {
        let mut evaluator = Self { engine, sequences: Vec::new(), current: 0, prompt_length: 0 };
        evaluator.select(0);
        evaluator
    }

    /// Turns to another sequence, which starts empty. The model must have been loaded with room for so many.
    pub(crate) fn select(&mut self, index: usize) {
        while self.sequences.len() <= index {
            self.sequences.push(Sequence::new(Vec::new(), Scope::private(), 0));
        }
        self.current = index;
    }

    /// Keeps the device open, with its compiled kernels.
    pub(super) fn into_hardware(self) -> Hardware {
        self.engine.runner.into_hardware()
    }

    pub(crate) fn runner(&mut self) -> &mut Runner {
        &mut self.engine.runner
    }

    pub(crate) fn summary(&self) -> &Summary {
        self.engine.summary()
    }

    pub(crate) fn vocab_size(&self) -> usize {
        self.engine.runner.config().vocab_size
    }

    /// What decoding has read since the last call.
    pub(crate) fn take_traffic(&mut self) -> Traffic {
        self.engine.runner.take_traffic()
    }

    /// Keeps only the first `length` tokens. A recurrent state may have to be computed again up to there, and is then saved
    /// for the next time.
    pub(crate) fn rewind(&mut self, length: usize) {
        let sequence = &mut self.sequences[self.current];
        self.engine.truncate(sequence, length);
        sequence.checkpoints = ArrayVec::from_iter([sequence.tokens.len()]);
    }

    /// Does now whatever `rewind` has left for the next tokens to do.
    pub(crate) fn catch_up(&mut self) -> Result<()> {
        self.compute(self.current..self.current + 1, None, &mut |_, _| Ok(()))?;
        self.engine.carry_out_transfers()
    }

    /// Switches the selector off or on, and empties the cache.
    pub(crate) fn set_exact(&mut self, exact: bool) {
        self.rewind(0);
        self.sequences[self.current].exact = exact;
    }

    /// The first `length` tokens are a prompt, and so exact under sketches, even if one is fed by itself.
    pub(crate) fn mark_prompt(&mut self, length: usize) {
        self.prompt_length = length;
    }

    /// Rewinds to the start that the cache shares with a prompt, and returns the rest: at least one, for its logits.
    pub(crate) fn keep_prefix<'a>(&mut self, prompt: &'a [u32]) -> &'a [u32] {
        let common = self.sequences[self.current]
            .tokens
            .iter()
            .zip(prompt)
            .take_while(|(held, id)| **held == Token::exact(**id))
            .count();
        self.rewind(common.min(prompt.len().saturating_sub(1)));
        &prompt[self.sequences[self.current].tokens.len()..]
    }

    /// Appends `tokens` and returns the logits of the last.
    pub(crate) fn feed(&mut self, tokens: &[u32]) -> Result<&[f32]> {
        self.append(tokens, false, None)?;
        Ok(self.engine.runner.scores(0).logits)
    }

    /// As `feed`, but chooses the next token. Where it can, the GPU picks the candidates.
    pub(crate) fn feed_and_sample(&mut self, tokens: &[u32], sampler: &mut Sampler, banned: &[u32]) -> Result<u32> {
        self.append(tokens, sampler.top_k_suffices(banned), None)?;
        self.engine.runner.scores(0).sample(sampler, banned)
    }

    /// As `feed`, for a model that was loaded to hand back activations in place of logits.
    pub(crate) fn capture(&mut self, tokens: &[u32], mut request: CaptureRequest) -> Result<()> {
        assert!(self.sequences[self.current].is_computed(), "a trace would gain rows for earlier tokens");
        self.append(tokens, false, Some(&mut request))
    }

    /// Appends a token to each of the first sequences, and computes them in as few batches as the back end allows.
    /// `take` gets each sequence's index and scores.
    pub(crate) fn feed_each(
        &mut self,
        tokens: &[u32],
        top_k_suffices: bool,
        mut take: impl FnMut(usize, Scores) -> Result<()>,
    ) -> Result<()> {
        for (index, &token) in tokens.iter().enumerate() {
            self.select(index);
            self.push(&[token], top_k_suffices, false)?;
        }
        self.compute(0..tokens.len(), None, &mut take)
    }

    /// After an error the sequence is as it was before.
    fn append(&mut self, tokens: &[u32], top_k_suffices: bool, capture: Option<&mut CaptureRequest>) -> Result<()> {
        let held = self.sequences[self.current].tokens.len();
        self.push(tokens, top_k_suffices, capture.is_some())?;
        self.compute(self.current..self.current + 1, capture, &mut |_, _| Ok(())).inspect_err(|_| self.rewind(held))
    }

    fn push(&mut self, tokens: &[u32], top_k_suffices: bool, is_captured: bool) -> Result<()> {
        let held = self.sequences[self.current].tokens.len();
        // With no new token there would be no new logits.
        check_tokens(tokens, if tokens.is_empty() { 0 } else { held }, self.vocab_size(), self.summary().context)?;
        let sequence = &mut self.sequences[self.current];
        let is_decoded = tokens.len() == 1 && held >= self.prompt_length && !is_captured;
        sequence.prompt_length = if is_decoded { held } else { held + tokens.len() };
        sequence.top_k_suffices = top_k_suffices;
        let is_sketched = is_decoded && self.engine.has_sketches() && !sequence.exact;
        sequence.tokens.extend(tokens.iter().map(|&id| Token { id, is_sketched }));
        Ok(())
    }

    /// Computes all that these sequences lack. `take` gets each one's index and scores as it is finished.
    fn compute(
        &mut self,
        indices: Range<usize>,
        mut capture: Option<&mut CaptureRequest>,
        take: &mut impl FnMut(usize, Scores) -> Result<()>,
    ) -> Result<()> {
        let sequences = &mut self.sequences[indices.clone()];
        while !sequences.iter().all(Sequence::is_computed) {
            let (mut room, mut batch) = (BatchRoom::new(&self.engine.runner, 0), ArrayVec::<_, MAX_SEGMENTS>::new());
            let waiting = indices.clone().zip(sequences.iter_mut()).filter(|(_, sequence)| !sequence.is_computed());
            for (index, sequence) in waiting {
                match self.engine.schedule(sequence, &mut room) {
                    Admission::Scheduled => batch.push((index, sequence)),
                    Admission::BatchFull => {}
                    Admission::NoPages => unreachable!("the cache has room for all the sequences"),
                }
            }
            self.engine.step(batch.iter_mut().map(|(_, sequence)| &mut **sequence), capture.as_deref_mut())?;
            for (segment, (index, sequence)) in batch.into_iter().enumerate() {
                if sequence.is_computed() {
                    take(index, self.engine.runner.scores(segment))?;
                }
            }
        }
        Ok(())
    }
}
