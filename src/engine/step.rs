//! The one step that replies, the server and the evaluations all drive: schedule some sequences, run them, commit.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::batch_room::BatchRoom;
use super::thresholds::{SELECTS_ALL, Thresholds};
use crate::kv::{KvCache, OpenSequence, Prefix, Scope, Token};
use crate::model::Weights;
use crate::plan::{MAX_CHUNK, MAX_SEGMENTS, Options, PAGE_TOKENS, Summary};
use crate::runner::{self, Batch, CaptureRequest, Hardware, OnLoad, Row, Runner, Segment};
use crate::{Error, Result};

/// Some tokens, and the pages of those that have been computed.
#[derive(Debug)]
pub(super) struct Sequence {
    pub tokens: Vec<Token>,
    /// The tokens after so many are decoded.
    pub prompt_length: usize,
    pub scope: Scope,
    /// Whether the classifiers select every neuron for it. Its scope must then be its own.
    pub exact: bool,
    /// See [`Prefix::trusted`].
    trusted: usize,
    /// The lengths at which other texts are likely to part from it. A recurrent state is saved at each.
    pub checkpoints: ArrayVec<usize, 2>,
    /// `None` before its first step, and while it is set aside.
    pages: Option<OpenSequence>,
    /// The positions that were last scheduled.
    pub chunk: Range<usize>,
    /// Whether only the highest of its next logits are needed.
    pub top_k_suffices: bool,
}

impl Sequence {
    pub(super) fn new(tokens: Vec<Token>, scope: Scope, trusted: usize) -> Self {
        Self {
            prompt_length: tokens.len(),
            tokens,
            scope,
            exact: false,
            trusted,
            checkpoints: ArrayVec::new(),
            pages: None,
            chunk: 0..0,
            top_k_suffices: false,
        }
    }

    fn is_decoded(&self, position: usize) -> bool {
        position >= self.prompt_length || self.tokens[position].is_sketched
    }

    /// How many of the tokens that wait can make one segment. Its rows are all of one kind, and a sketched one is alone.
    fn alike_rows(&self) -> usize {
        let are_decoded = self.is_decoded(self.computed());
        let is_alike = |&index: &usize| self.is_decoded(index) == are_decoded && !self.tokens[index].is_sketched;
        (self.computed()..self.tokens.len()).take(MAX_CHUNK).take_while(is_alike).count().max(1)
    }

    /// Whether it waits for one token, as a reply does.
    pub(super) fn is_decoding(&self) -> bool {
        self.computed() + 1 == self.tokens.len()
    }

    pub(super) fn is_open(&self) -> bool {
        self.pages.is_some()
    }

    /// How many of its tokens its pages hold.
    pub(super) fn computed(&self) -> usize {
        self.pages.as_ref().map_or(0, OpenSequence::length)
    }

    pub(super) fn is_computed(&self) -> bool {
        self.computed() == self.tokens.len()
    }
}

#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub(super) enum Admission {
    Scheduled,
    /// It must wait for a later batch.
    BatchFull,
    /// Other sequences hold the pages that it needs.
    NoPages,
}

/// Fails unless a model could run these tokens, after the `held` ones.
pub(super) fn check_tokens(tokens: &[u32], held: usize, vocab_size: usize, context: usize) -> Result<()> {
    let needed = held + tokens.len();
    if needed == 0 {
        return Err(Error::InvalidInput("there are no tokens to run: give some text".into()));
    } else if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
        return Err(Error::InvalidInput(format!("token {token} is not among the model's {vocab_size}")));
    } else if needed > context {
        return Err(Error::ContextFull { needed, context });
    }
    Ok(())
}

/// A runner, and the books of its KV cache.
pub(crate) struct Engine {
    pub(super) runner: Runner,
    pub(super) cache: KvCache,
    /// The options that change what a token computes to, in words.
    arithmetic: String,
    thresholds: Thresholds,
    rows: Vec<Row>,
}

impl Engine {
    /// Opens the device that `options` name, and loads the model on it.
    pub(crate) fn load(weights: Weights, options: &Options, on_load: OnLoad) -> Result<Self> {
        Self::load_on(Hardware::open(&weights, options)?, weights, options, on_load)
    }

    pub(super) fn load_on(hardware: Hardware, weights: Weights, options: &Options, on_load: OnLoad) -> Result<Self> {
        let thresholds = Thresholds::new(&weights, options);
        let Options { exact, threshold, adaptive_threshold, .. } = options;
        let arithmetic = format!("{} {exact} {threshold:?} {adaptive_threshold}", weights.layers[0].query.format);
        let runner = Runner::load(hardware, weights, options, on_load)?;
        Ok(Self {
            cache: KvCache::new(runner.plan().cache.sizes()),
            runner,
            arithmetic,
            thresholds,
            rows: Vec::with_capacity(MAX_CHUNK + MAX_SEGMENTS),
        })
    }

    /// What `load` would put where. It loads no weights.
    pub(crate) fn plan(weights: &Weights, options: &Options) -> Result<Summary> {
        runner::plan_only(Hardware::open(weights, options)?, weights, options)
    }

    pub(crate) fn summary(&self) -> &Summary {
        &self.runner.plan().summary
    }

    /// All that a page's bytes depend on, beside the model and the tokens. Its first word names their layout, and must
    /// change with that.
    pub(super) fn cache_settings(&self) -> String {
        let (plan, config) = (self.runner.plan(), self.runner.config());
        let layout = if self.runner.gpu().is_some() { "gpu1" } else { "cpu1" };
        let mut rotations = vec![[0.0_f32; 2]; config.rope.frequencies.len()];
        config.rope.rotations(PAGE_TOKENS, &mut rotations);
        // Systems differ in the last bits of a sine.
        let rope: f32 = rotations.as_flattened().iter().sum();
        let windows = plan.cache.pools.map(|pool| pool.window);
        let (cache_type, fetch) = (plan.cache.cache_type, plan.summary.fetch);
        let (activation, epsilon) = (config.layers[0].ffn.activation(), config.output_norm.epsilon);
        format!("{layout} {cache_type} {} {fetch:?} {windows:?} {rope:.3} {activation:?} {epsilon}", self.arithmetic)
    }

    /// Whether a decoded token differs from the same token in a prompt.
    pub(super) fn has_sketches(&self) -> bool {
        !self.runner.plan().layout.choices.is_empty()
    }

    /// Reserves pages and `room` for the next chunk of a sequence that is not all computed. A chunk waits rather than
    /// take what room is left, since its length can change a result's rounding.
    pub(super) fn schedule(&mut self, sequence: &mut Sequence, room: &mut BatchRoom) -> Admission {
        if room.is_full() {
            return Admission::BatchFull;
        }
        let was_open = sequence.is_open();
        if !was_open {
            let Sequence { ref tokens, scope, trusted, .. } = *sequence;
            // The last token is always computed, for its logits.
            sequence.pages = self.cache.open(Prefix { scope, tokens, trusted, most: tokens.len() - 1 });
        }
        let position = sequence.computed();
        let mut length = sequence.alike_rows().min(room.longest_chunk(position));
        sequence.trusted = position.max(sequence.trusted);
        let Some(pages) = &mut sequence.pages else { return Admission::NoPages };
        if self.cache.is_recurrent() {
            for &checkpoint in &sequence.checkpoints {
                if checkpoint > position {
                    length = length.min(checkpoint - position);
                } else if checkpoint == position || !was_open {
                    self.cache.checkpoint(pages, checkpoint);
                }
            }
        }
        if !room.fits(position, length) {
            return Admission::BatchFull;
        } else if !self.cache.reserve(pages, length) {
            return Admission::NoPages;
        }
        room.take(position, length);
        sequence.chunk = position..position + length;
        Admission::Scheduled
    }

    /// Computes the chunks that were scheduled for one batch. The runner then has a segment's scores for each.
    pub(super) fn step<'a>(
        &mut self,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        capture: Option<&mut CaptureRequest>,
    ) -> Result<()> {
        let mut sequences: ArrayVec<_, MAX_SEGMENTS> = sequences.into_iter().collect();
        let outcome = self.carry_out_transfers().and_then(|()| self.run(sequences.iter().map(|it| &**it), capture));
        if outcome.is_err() && self.cache.is_recurrent() {
            // The pass may have advanced the states of some layers, so each sequence must go back to a saved one.
            for pages in sequences.iter_mut().filter_map(|sequence| sequence.pages.take()) {
                self.cache.abandon(pages);
            }
        }
        outcome?;
        for Sequence { tokens, pages, chunk, trusted, .. } in sequences {
            if let Some(pages) = pages {
                self.cache.commit(pages, &tokens[chunk.clone()]);
            }
            *trusted = chunk.end.max(*trusted);
        }
        Ok(())
    }

    pub(super) fn carry_out_transfers(&mut self) -> Result<()> {
        self.cache.take_transfers().try_for_each(|transfer| self.runner.transfer(transfer))
    }

    /// Loads the model again under other `options`. What is cached waits in the swap space. No sequence may be open.
    pub(super) fn reload(&mut self, weights: &Weights, options: &Options) -> Result<()> {
        let sizes = self.runner.plan_under(weights, options)?.cache.sizes();
        self.cache.vacate(sizes);
        if let Err(error) = self.carry_out_transfers() {
            self.reset(std::iter::empty());
            return Err(error);
        }
        self.runner.reload(weights, options, sizes)?;
        self.cache.resize(self.runner.plan().cache.sizes());
        Ok(())
    }

    fn run<'a>(
        &mut self,
        sequences: impl Iterator<Item = &'a Sequence>,
        capture: Option<&mut CaptureRequest>,
    ) -> Result<()> {
        let is_trial = capture.as_ref().is_some_and(|capture| capture.choices.is_some());
        let mut segments = ArrayVec::<_, MAX_SEGMENTS>::new();
        self.rows.clear();
        for sequence in sequences {
            let first_row = self.rows.len();
            for index in sequence.chunk.clone() {
                let (token, before) =
                    (sequence.tokens[index], index.checked_sub(1).map(|before| sequence.tokens[before].id));
                self.rows.push(Row {
                    token: token.id,
                    threshold: if sequence.exact { SELECTS_ALL } else { self.thresholds.of(before, token.id) },
                    is_decoded: sequence.is_decoded(index),
                    is_sketched: token.is_sketched || is_trial,
                });
            }
            let pages = sequence.pages.as_ref().expect("a sequence that runs is open");
            segments.push(Segment {
                rows: first_row..self.rows.len(),
                position: sequence.chunk.start,
                text: &sequence.tokens,
                page_tables: pages.page_tables(),
                state: pages.state(),
                top_k_suffices: sequence.top_k_suffices || sequence.chunk.end < sequence.tokens.len(),
            });
        }
        self.runner.run(Batch { rows: &self.rows, segments: &segments }, capture)
    }

    /// Keeps only a sequence's first `length` tokens.
    pub(super) fn truncate(&mut self, sequence: &mut Sequence, length: usize) {
        sequence.tokens.truncate(length);
        sequence.trusted = length.min(sequence.trusted);
        sequence.pages = sequence.pages.take().and_then(|pages| self.cache.truncate(pages, length));
    }

    /// Records that what has been computed of a sequence is a whole text.
    pub(super) fn mark_end(&mut self, sequence: &Sequence) {
        if let Some(pages) = &sequence.pages {
            self.cache.mark_end(pages);
        }
    }

    /// Lets others have a sequence's pages. Its next step finds them again, or computes what is gone.
    pub(super) fn set_aside(&mut self, sequence: &mut Sequence) {
        if let Some(pages) = sequence.pages.take() {
            self.cache.close(pages);
        }
    }

    /// Ends a sequence. Its pages stay cached, unless no other could find them.
    pub(super) fn finish(&mut self, sequence: &mut Sequence) {
        self.mark_end(sequence);
        self.set_aside(sequence);
        if let Scope::Private(_) = sequence.scope {
            self.cache.forget(sequence.scope);
        }
    }

    /// Starts the cache afresh, after a panic that may have left it half written.
    pub(super) fn reset<'a>(&mut self, sequences: impl Iterator<Item = &'a mut Sequence>) {
        self.cache = KvCache::new(self.runner.plan().cache.sizes());
        for sequence in sequences {
            sequence.pages = None;
        }
    }
}
