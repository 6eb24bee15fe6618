//! The one step that replies, the server and the evaluations all drive: schedule some sequences, run them, commit.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::batch_room::BatchRoom;
use super::sequence::Sequence;
use super::thresholds::{SELECTS_ALL, Thresholds};
use crate::cpu::TreeMask;
use crate::kv::{KvCache, Prefix, Scope};
use crate::model::{Activation, Weights};
use crate::plan::{CacheSizes, GEMV_TOKENS, MAX_CHUNK, MAX_SEGMENTS, Options, PAGE_TOKENS, Summary};
use crate::runner::{self, Batch, CaptureRequest, Hardware, OnLoad, OutputRow, Row, Runner, Segment};
use crate::{Error, Result};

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
    /// The draft model or the MTP head, on the same device.
    pub(super) drafter: Option<Box<Self>>,
    /// The hidden states that an MTP head's next step reads. See [`Batch::hidden`].
    pub(super) hidden: Vec<f32>,
    /// Those of the last batch.
    rows: Vec<Row>,
    /// The rows whose logits the runner holds.
    outputs: ArrayVec<OutputRow, MAX_SEGMENTS>,
}

impl Engine {
    /// Opens the device that `options` name, and loads the model on it.
    pub(crate) fn load(weights: Weights, options: &Options, on_load: OnLoad) -> Result<Self> {
        Self::load_on(Hardware::open(&weights, options)?, weights, options, on_load)
    }

    pub(super) fn load_on(hardware: Hardware, weights: Weights, options: &Options, on_load: OnLoad) -> Result<Self> {
        let thresholds = Thresholds::new(&weights, options);
        let Options { exact, threshold, adaptive_threshold, .. } = options;
        let first_format =
            weights.layers.iter().flat_map(|layer| &layer.projections).map(|it| it.format.to_string()).next();
        let first_format = first_format.unwrap_or_default();
        let arithmetic = format!("{} {exact} {threshold:?} {adaptive_threshold}", first_format);
        let runner = Runner::load(hardware, weights, options, on_load)?;
        let mut engine = Self::new(runner, thresholds, arithmetic);
        engine.load_drafter(None)?;
        Ok(engine)
    }

    fn new(runner: Runner, thresholds: Thresholds, arithmetic: String) -> Self {
        Self {
            cache: KvCache::new(runner.plan().cache.sizes()),
            runner,
            arithmetic,
            thresholds,
            drafter: None,
            hidden: Vec::new(),
            rows: Vec::with_capacity(MAX_CHUNK + MAX_SEGMENTS),
            outputs: ArrayVec::new(),
        }
    }

    /// Loads any drafter that the plan has. It takes over what an `earlier` one had cached.
    fn load_drafter(&mut self, earlier: Option<Box<Self>>) -> Result<()> {
        let Some(runner) = self.runner.load_drafter()? else { return Ok(()) };
        let drafter = self.runner.plan().guessing.drafter.as_ref().expect("the plan names the drafter that it has");
        let mut drafter = Self::new(runner, Thresholds::new(&drafter.weights, &Options::default()), String::new());
        if let Some(earlier) = earlier {
            drafter.cache = earlier.cache;
            drafter.cache.resize(drafter.runner.plan().cache.sizes());
            drafter.runner.inherit_swap(earlier.runner);
        }
        self.drafter = Some(Box::new(drafter));
        Ok(())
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
        let mut rotations = vec![[0.0_f32; 2]; config.rotation_pairs()];
        config.rotations(PAGE_TOKENS, false, &mut rotations);
        // Systems differ in the last bits of a sine.
        let rope: f32 = rotations.as_flattened().iter().sum();
        let windows = plan.cache.pools.map(|pool| pool.window);
        let (cache_type, fetch) = (plan.cache.cache_type, plan.summary.fetch);
        let activation = config.layers.iter().find_map(|layer| layer.ffn.activation()).unwrap_or(Activation::Silu);
        let epsilon = config.output_norm.epsilon;
        format!("{layout} {cache_type} {} {fetch:?} {windows:?} {rope:.3} {activation:?} {epsilon}", self.arithmetic)
    }

    /// Whether a decoded token differs from the same token in a prompt.
    pub(super) fn has_sketches(&self) -> bool {
        !self.runner.plan().layout.choices.is_empty()
    }

    /// The most tokens in a text that takes the model's usual rotations. Only a model with LongRoPE has a limit.
    pub(super) fn longest_short_text(&self) -> usize {
        self.runner.config().rope.long.as_ref().map_or(usize::MAX, |long| long.original_context)
    }

    /// The scope in which the pages of a text of this `length` are cached.
    pub(super) fn cache_scope(&self, scope: Scope, length: usize) -> Scope {
        if length > self.longest_short_text() { scope.of_long_texts() } else { scope }
    }

    /// A text that becomes long, or short again, has other keys at every position. So it lets go of its pages.
    fn choose_rotations(&mut self, sequence: &mut Sequence) {
        let is_long = sequence.tokens.len() > self.longest_short_text();
        if sequence.is_long != is_long {
            self.set_aside(sequence);
            sequence.is_long = is_long;
        }
    }

    /// Reserves pages and `room` for the next chunk of a sequence that is not all computed. A chunk waits rather than
    /// take what room is left, since its length can change a result's rounding.
    pub(super) fn schedule(&mut self, sequence: &mut Sequence, room: &mut BatchRoom) -> Admission {
        if room.is_full() {
            return Admission::BatchFull;
        }
        self.choose_rotations(sequence);
        let was_open = sequence.is_open();
        if !was_open {
            let Sequence { ref tokens, scope, trusted, reuses_only_trusted, .. } = *sequence;
            let scope = self.cache_scope(scope, tokens.len());
            // The last token is always computed, for its logits.
            let most = (tokens.len() - 1).min(if reuses_only_trusted { trusted } else { usize::MAX });
            sequence.pages = self.cache.open(Prefix { scope, tokens, trusted, most });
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

    /// Reserves pages for so many `rows` after what a sequence has computed. Returns false if others hold them.
    pub(super) fn reserve(&mut self, sequence: &mut Sequence, rows: usize) -> bool {
        sequence.pages.as_mut().is_some_and(|pages| self.cache.reserve(pages, rows))
    }

    /// Computes the chunks that were scheduled for one batch, and any guesses after them. The runner's first outputs are then
    /// those of each chunk's last row. If there were guesses, [`Self::accept`] must follow.
    pub(super) fn step<'a>(
        &mut self,
        sequences: impl IntoIterator<Item = &'a mut Sequence>,
        capture: Option<&mut CaptureRequest>,
    ) -> Result<()> {
        let mut sequences: ArrayVec<_, MAX_SEGMENTS> = sequences.into_iter().collect();
        if let Err(error) = self.carry_out_transfers().and_then(|()| self.run(&mut sequences, capture)) {
            self.give_up_states(sequences.into_iter());
            return Err(error);
        }
        for sequence in sequences {
            self.commit(sequence, sequence.chunk.len());
        }
        Ok(())
    }

    fn run(&mut self, sequences: &mut [&mut Sequence], capture: Option<&mut CaptureRequest>) -> Result<()> {
        let is_trial = capture.as_ref().is_some_and(|capture| capture.choices.is_some());
        self.rows.clear();
        self.outputs.clear();
        for sequence in sequences.iter_mut() {
            for index in sequence.chunk.clone() {
                let (token, before) =
                    (sequence.tokens[index], index.checked_sub(1).map(|before| sequence.tokens[before].id));
                self.rows.push(Row {
                    token: token.id,
                    threshold: self.threshold(sequence, before, token.id),
                    is_decoded: sequence.is_decoded(index),
                    is_sketched: token.is_sketched || is_trial,
                    mask: TreeMask::NONE,
                });
            }
            sequence.root_row = self.rows.len() - 1;
            self.add_guessed_rows(sequence, 0);
            let top_k_suffices = sequence.top_k_suffices || sequence.chunk.end < sequence.tokens.len();
            self.outputs.push(OutputRow { row: sequence.root_row, top_k_suffices });
        }
        for sequence in sequences.iter() {
            self.want_chain(sequence, 1..sequence.chain_from(0).end, self.chain_length(sequences.len()) - 1);
        }
        if self.runner.plan().guessing.is_mtp_head {
            self.outputs.clear();
        }
        let segments: ArrayVec<_, MAX_SEGMENTS> = sequences.iter().map(|sequence| last_segment(sequence)).collect();
        let is_tentative = sequences.iter().any(|sequence| !sequence.guesses.is_empty());
        let Self { rows, outputs, hidden, .. } = self;
        self.runner.run(Batch { rows, segments: &segments, outputs, is_tentative, hidden }, capture)
    }

    fn threshold(&self, sequence: &Sequence, before: Option<u32>, token: u32) -> f32 {
        if sequence.exact { SELECTS_ALL } else { self.thresholds.of(before, token) }
    }

    /// Adds the rows of a sequence's guesses from the `first` on.
    fn add_guessed_rows(&mut self, sequence: &Sequence, first: usize) {
        for guess in &sequence.guesses[first..] {
            let root = || sequence.tokens[sequence.chunk.end - 1].id;
            let before = guess.parent.checked_sub(1).map_or_else(root, |index| sequence.guesses[index].token);
            let threshold = self.threshold(sequence, Some(before), guess.token);
            self.rows.push(Row {
                token: guess.token,
                threshold,
                is_decoded: true,
                is_sketched: false,
                mask: guess.mask,
            });
        }
    }

    /// How many rows of each of so many `sequences` get their logits at once. The head is read once for a GEMV's rows, and most
    /// of a tree's are never reached.
    fn chain_length(&self, sequences: usize) -> usize {
        (self.runner.limits().segments.min(GEMV_TOKENS) / sequences).max(1)
    }

    /// Adds at most so many `rows` of a sequence's tree to the outputs.
    fn want_chain(&mut self, sequence: &Sequence, rows: Range<usize>, most: usize) {
        for row in rows.take(most) {
            self.outputs.push(OutputRow { row: sequence.root_row + row, top_k_suffices: sequence.top_k_suffices });
        }
    }

    /// Which of the runner's outputs is that of a row of a sequence's tree, if any is.
    pub(super) fn output_of(&self, sequence: &Sequence, row: usize) -> Option<usize> {
        self.outputs.iter().position(|output| output.row == sequence.root_row + row)
    }

    /// Replaces the outputs of the last step with those of a row of each sequence's tree, and of the rows that follow it.
    pub(super) fn score(&mut self, wanted: &[(&Sequence, usize)]) -> Result<()> {
        self.outputs.clear();
        for &(sequence, row) in wanted {
            self.want_chain(sequence, sequence.chain_from(row), self.chain_length(wanted.len()));
        }
        self.runner.score(&self.outputs)
    }

    /// Ends a step that had guesses. Each of its sequences keeps the path to a row, whose tokens it must have been given.
    pub(super) fn accept(&mut self, kept: &mut [(&mut Sequence, usize)]) -> Result<()> {
        // After a panic the cache has been started afresh.
        if !kept.iter().all(|(sequence, _)| sequence.is_open()) {
            return Ok(());
        }
        let segments: ArrayVec<_, MAX_SEGMENTS> = kept.iter().map(|(sequence, _)| last_segment(sequence)).collect();
        self.outputs.clear();
        for (sequence, row) in kept.iter() {
            self.want_chain(sequence, *row..row + 1, 1);
        }
        let batch =
            Batch { rows: &self.rows, segments: &segments, outputs: &self.outputs, is_tentative: true, hidden: &[] };
        let outcome = self.runner.commit(batch);
        drop(segments);
        if outcome.is_err() {
            self.give_up_states(kept.iter_mut().map(|(sequence, _)| &mut **sequence));
            return outcome;
        }
        for (sequence, row) in kept {
            self.commit(sequence, sequence.path_back_from(*row).count());
        }
        Ok(())
    }

    /// The guess at which [`Self::try_guesses`] starts, if those before the `first` have run. A recurrent state has not moved
    /// past the last known token, so it runs them all again.
    pub(super) fn first_to_try(&self, first: usize) -> usize {
        if self.cache.is_recurrent() { 0 } else { first }
    }

    /// Runs a drafter on the guesses of a sequence that is all computed, and commits nothing. Those before the `first` have
    /// run, and each of the others is an output.
    pub(super) fn try_guesses(&mut self, sequence: &Sequence, first: usize) -> Result<()> {
        let start = self.first_to_try(first);
        self.rows.clear();
        self.outputs.clear();
        self.add_guessed_rows(sequence, start);
        if !self.runner.plan().guessing.is_mtp_head {
            self.outputs.extend((first - start..self.rows.len()).map(|row| OutputRow { row, top_k_suffices: true }));
        }
        self.carry_out_transfers()?;
        let segments = &[segment(sequence, 0..self.rows.len(), sequence.computed() + start)];
        let Self { rows, outputs, hidden, .. } = self;
        self.runner.run(Batch { rows, segments, outputs, is_tentative: true, hidden }, None)
    }

    /// Records that a sequence's pages hold so many more of its `tokens`.
    fn commit(&mut self, sequence: &mut Sequence, tokens: usize) {
        let end = sequence.computed() + tokens;
        if let Some(pages) = &mut sequence.pages {
            self.cache.commit(pages, &sequence.tokens[end - tokens..end]);
        }
        sequence.trusted = end.max(sequence.trusted);
    }

    /// A pass that failed may have advanced the states of some layers, so each sequence must go back to a saved one.
    fn give_up_states<'a>(&mut self, sequences: impl Iterator<Item = &'a mut Sequence>) {
        if self.cache.is_recurrent() {
            for pages in sequences.filter_map(|sequence| sequence.pages.take()) {
                self.cache.abandon(pages);
            }
        }
    }

    pub(super) fn carry_out_transfers(&mut self) -> Result<()> {
        self.cache.take_transfers().try_for_each(|transfer| self.runner.transfer(transfer))
    }

    /// Loads the model again under other `options`. What is cached waits in the swap space. No sequence may be open.
    pub(super) fn reload(&mut self, weights: &Weights, options: &Options) -> Result<()> {
        let plan = self.runner.plan_under(weights, options)?;
        let sizes = plan.cache.sizes();
        self.vacate(sizes)?;
        let mut earlier = self.drafter.take();
        if let Some(drafter) = &mut earlier {
            drafter.vacate(plan.drafter.map(|plan| plan.cache.sizes()).unwrap_or_default())?;
            drafter.runner.unload();
        }
        self.runner.reload(weights, options, sizes)?;
        self.cache.resize(self.runner.plan().cache.sizes());
        self.load_drafter(earlier)
    }

    fn vacate(&mut self, next_sizes: CacheSizes) -> Result<()> {
        self.cache.vacate(next_sizes);
        self.carry_out_transfers().inspect_err(|_| self.reset(std::iter::empty()))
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
        if let (Some(drafter), Some(draft)) = (&mut self.drafter, &mut sequence.draft) {
            drafter.set_aside(draft);
        }
    }

    /// Ends a sequence. Its pages stay cached, unless no other could find them.
    pub(super) fn finish(&mut self, sequence: &mut Sequence) {
        if let (Some(drafter), Some(draft)) = (&mut self.drafter, &mut sequence.draft) {
            drafter.finish(draft);
        }
        self.mark_end(sequence);
        self.set_aside(sequence);
        if let Scope::Private(_) = sequence.scope {
            self.cache.forget(sequence.scope);
            self.cache.forget(sequence.scope.of_long_texts());
        }
    }

    /// Starts the cache afresh, after a panic that may have left it half written.
    pub(super) fn reset<'a>(&mut self, sequences: impl Iterator<Item = &'a mut Sequence>) {
        self.cache = KvCache::new(self.runner.plan().cache.sizes());
        if let Some(drafter) = &mut self.drafter {
            drafter.cache = KvCache::new(drafter.runner.plan().cache.sizes());
        }
        for sequence in sequences {
            (sequence.pages, sequence.draft) = (None, None);
        }
    }
}

/// A sequence's part of the last batch: its chunk and its guesses.
fn last_segment(sequence: &Sequence) -> Segment<'_> {
    let after_chunk = sequence.root_row + 1;
    segment(sequence, after_chunk - sequence.chunk.len()..after_chunk + sequence.guesses.len(), sequence.chunk.start)
}

fn segment(sequence: &Sequence, rows: Range<usize>, position: usize) -> Segment<'_> {
    let pages = sequence.pages.as_ref().expect("a sequence that runs is open");
    Segment {
        rows,
        position,
        text: &sequence.tokens,
        is_long: sequence.is_long,
        page_tables: pages.page_tables(),
        state: pages.state(),
    }
}
