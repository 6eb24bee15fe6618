//! Grows a tree of guesses with a small model, or with an MTP head, a level in each pass.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::drafter::{Aim, Drafter};
use super::tree::{GuessTree, MAX_CHILDREN, ROOT, Source};
use crate::Result;
use crate::engine::batch_room::BatchRoom;
use crate::engine::sequence::Sequence;
use crate::engine::step::{Admission, Engine};
use crate::kv::Token;
use crate::plan::MAX_TREE_ROWS;
use crate::runner::{Runner, Scores};
use crate::text::Candidate;

/// The most nodes whose children one pass proposes.
const MAX_WIDTH: usize = 16;
/// How many tokens the drafter may lag behind its model before it catches up with no guess being wanted.
const MOST_LAG: usize = 64;
/// The least temperature at which a drafter's logits are read. Its first choice is not sure to be a greedy reply's.
const LEAST_TEMPERATURE: f32 = 0.6;
/// Logits this far below the highest add nothing that matters to a softmax.
const NEGLIGIBLE: f32 = 12.0;

#[derive(Debug)]
pub(super) struct ModelDrafter {
    temperature: f32,
    /// How many of the prompt's tokens the model could reuse. The drafter reuses no more, or its time would tell a client how
    /// much of another's text it had guessed.
    reusable: Option<usize>,
    /// The node of each row of the drafter's own tree, which holds those whose children it has proposed.
    nodes: ArrayVec<usize, MAX_TREE_ROWS>,
    /// The model's hidden states that an MTP head has yet to read, `[position - first_position][streams_width]`.
    model_hidden: Vec<f32>,
    first_position: usize,
    /// An MTP head's own hidden states for the rows of its tree, `[row][streams_width]`.
    own_hidden: Vec<f32>,
    /// An MTP head's outputs for one level of the tree, which the model's output head multiplies, `[row][hidden_size]`.
    outputs: Vec<f32>,
}

impl ModelDrafter {
    /// Makes the drafter of a reply that is sampled at this `temperature`.
    pub(super) fn new(temperature: f32) -> Self {
        Self {
            temperature: temperature.max(LEAST_TEMPERATURE),
            reusable: None,
            nodes: ArrayVec::new(),
            model_hidden: Vec::new(),
            first_position: 0,
            own_hidden: Vec::new(),
            outputs: Vec::new(),
        }
    }

    /// Keeps what an MTP head needs of some `rows` of the model's last batch, which hold the positions from this one on.
    pub(super) fn remember(&mut self, model: &Runner, position: usize, rows: impl Iterator<Item = usize>) {
        if position != self.first_position + self.model_hidden.len() / model.config().streams_width() {
            self.model_hidden.clear();
            self.first_position = position;
        }
        for row in rows {
            model.append_hidden(row, &mut self.model_hidden);
        }
    }

    /// Follows the model through a prompt, or through a stretch with no guesses.
    pub(super) fn keep_up(&mut self, engine: &mut Engine, sequence: &mut Sequence) -> Result<()> {
        let Some(drafter) = &mut engine.drafter else { return Ok(()) };
        self.reusable.get_or_insert(sequence.trusted);
        let length = sequence.computed();
        if length >= sequence.draft.as_ref().map_or(0, |draft| draft.tokens.len()) + MOST_LAG {
            self.catch_up(drafter, sequence, length)?;
        }
        Ok(())
    }

    /// Has the drafter compute a sequence's first `length` tokens. Returns false if it has no room for them, or had them all.
    fn catch_up(&mut self, drafter: &mut Engine, sequence: &mut Sequence, length: usize) -> Result<bool> {
        let (config, is_mtp_head) = (drafter.runner.config(), drafter.runner.plan().guessing.is_mtp_head);
        let (width, vocab_size) = (config.streams_width(), config.vocab_size as u32);
        // Each row of an MTP head has a token, and the model's output for the one before.
        let text = &sequence.tokens[usize::from(is_mtp_head)..length];
        let draft = sequence.draft.get_or_insert_with(|| {
            let reusable = self.reusable.unwrap_or(0).saturating_sub(is_mtp_head.into());
            let mut draft = Sequence::new(Vec::with_capacity(sequence.tokens.capacity()), sequence.scope, reusable);
            (draft.prompt_length, draft.top_k_suffices, draft.reuses_only_trusted) = (usize::MAX, true, true);
            // An MTP head's text starts one token later.
            let checkpoints = sequence.checkpoints.iter().map(|length| length.saturating_sub(is_mtp_head.into()));
            draft.checkpoints.extend(checkpoints.filter(|&length| length > 0));
            Box::new(draft)
        });
        // A model may have more tokens of padding than its drafter.
        let fresh = text.get(draft.tokens.len()..).unwrap_or_default();
        draft.tokens.extend(fresh.iter().map(|token| Token::exact(token.id.min(vocab_size - 1))));
        draft.guesses.clear();

        let mut has_run = false;
        while !draft.is_computed() && draft.tokens.len() <= drafter.summary().context {
            if drafter.schedule(draft, &mut BatchRoom::new(&drafter.runner, 0)) != Admission::Scheduled {
                drafter.set_aside(draft);
                has_run = false;
                break;
            }
            drafter.hidden.clear();
            if is_mtp_head {
                self.append_model_hidden(draft.chunk.clone(), width, &mut drafter.hidden);
            }
            drafter.step([&mut **draft], None)?;
            has_run = true;
        }
        let read = draft.tokens.len().saturating_sub(self.first_position).min(self.model_hidden.len() / width);
        self.model_hidden.drain(..read * width);
        // A chunk of the prompt needed far more room than the reply will.
        self.model_hidden.shrink_to(4 * MOST_LAG * width);
        self.first_position += read;
        Ok(has_run)
    }

    /// Appends the model's hidden state at each of these `positions`. There is none for a position that the model found in its
    /// cache, so the head gets zeros there, and has only the token to go by.
    fn append_model_hidden(&self, positions: Range<usize>, width: usize, hidden: &mut Vec<f32>) {
        for position in positions {
            let row = position.checked_sub(self.first_position);
            match row.and_then(|row| self.model_hidden.chunks(width).nth(row)) {
                Some(kept) => hidden.extend(kept),
                None => hidden.resize(hidden.len() + width, 0.0),
            }
        }
    }

    /// Proposes children for the nodes of the drafter's rows from the `first` on. They lay in its last batch from `batch_row` on.
    fn add_children(
        &mut self,
        [model, drafter]: [&mut Runner; 2],
        (first, batch_row): (usize, usize),
        tree: &mut GuessTree,
    ) -> Result<()> {
        let (nodes, vocab_size) = (&self.nodes[first..], model.config().vocab_size);
        let scored = if drafter.plan().guessing.is_mtp_head {
            self.outputs.clear();
            for row in batch_row..batch_row + nodes.len() {
                drafter.append_hidden(row, &mut self.own_hidden);
                drafter.append_output(row, &mut self.outputs);
            }
            model.score_given(&self.outputs)?;
            model
        } else {
            drafter
        };
        for (output, &node) in nodes.iter().enumerate() {
            for (token, probability) in likeliest(scored.scores(output), self.temperature) {
                if (token as usize) < vocab_size {
                    tree.add(node, token, Source::Model, probability);
                }
            }
        }
        tree.rank();
        Ok(())
    }

    /// At most so many nodes whose children are worth a pass, each with its parent's row.
    fn frontier(&self, tree: &GuessTree, aim: Aim, most: usize) -> ArrayVec<(usize, usize), MAX_WIDTH> {
        let best = tree.best(aim.guesses);
        let to_beat = if best.len() == aim.guesses { best.last().map_or(1.0, |&it| tree.node(it).chance) } else { 0.0 };
        // A child is worth having when the drafter is surer of it than usual.
        let hoped_step = (1.0 + tree.hit_rate.get()) / 2.0;
        let (mut frontier, mut gain) = (ArrayVec::new(), 0.0);
        for &index in best.iter().filter(|index| !self.nodes.contains(index)) {
            let node = tree.node(index);
            if frontier.len() == most || node.chance * hoped_step <= to_beat {
                break;
            }
            if let Some(parent_row) = self.nodes.iter().position(|&it| it == node.parent)
                && node.depth < aim.depth
            {
                frontier.push((index, parent_row));
                gain += node.chance * hoped_step - to_beat;
            }
        }
        if gain < aim.least_gain { ArrayVec::new() } else { frontier }
    }
}

impl Drafter for ModelDrafter {
    fn propose(&mut self, engine: &mut Engine, sequence: &mut Sequence, aim: Aim, tree: &mut GuessTree) -> Result<()> {
        let Engine { runner: model, drafter: Some(drafter), .. } = engine else { return Ok(()) };
        if !self.catch_up(drafter, sequence, sequence.tokens.len())? {
            return Ok(());
        }
        let draft = sequence.draft.as_mut().expect("the drafter has just computed it");
        self.nodes.clear();
        self.own_hidden.clear();
        self.nodes.push(ROOT);
        self.add_children([model, &mut drafter.runner], (0, draft.root_row), tree)?;

        let (limits, width) = (drafter.runner.limits(), model.config().streams_width());
        let most_rows = limits.tentative_rows.min(1 + drafter.summary().context - draft.computed());
        let widest = (aim.guesses.div_ceil(4)).min(MAX_WIDTH).min(limits.segments).min(model.limits().segments);
        loop {
            let (first, room) = (self.nodes.len(), most_rows.saturating_sub(self.nodes.len()));
            let frontier = self.frontier(tree, aim, widest.min(room));
            if frontier.is_empty() || !drafter.reserve(draft, first - 1 + frontier.len()) {
                return Ok(());
            }
            for (node, parent_row) in frontier {
                draft.guess(tree.node(node).token.min(drafter.runner.config().vocab_size as u32 - 1), parent_row);
                self.nodes.push(node);
            }
            let start = drafter.first_to_try(first - 1);
            drafter.hidden.clear();
            for guess in &draft.guesses[start..] {
                drafter.hidden.extend(self.own_hidden.chunks(width).nth(guess.parent).unwrap_or_default());
            }
            drafter.try_guesses(draft, first - 1)?;
            self.add_children([model, &mut drafter.runner], (first, first - 1 - start), tree)?;
        }
    }
}

/// The likeliest tokens, with their probabilities.
fn likeliest(scores: Scores, temperature: f32) -> impl Iterator<Item = (u32, f32)> {
    let logits = if scores.top_k.is_empty() { scores.logits } else { &[] };
    let all =
        logits.iter().zip(0..).map(|(&logit, token)| Candidate { token, logit }).chain(scores.top_k.iter().copied());
    let highest = all.clone().fold(f32::MIN, |highest, candidate| highest.max(candidate.logit));
    let mut best = ArrayVec::<Candidate, MAX_CHILDREN>::new();
    // A GPU lists its logits in no fixed order, and a sum of integers does not depend on it.
    let (mut total, unit) = (0_u64, 2_f32.powi(30));
    for candidate in all.filter(|candidate| candidate.logit > highest - NEGLIGIBLE * temperature) {
        total += (((candidate.logit - highest) / temperature).exp() * unit) as u64;
        let rank = best.partition_point(|other| other.likeliest_first(&candidate).is_lt());
        if rank < MAX_CHILDREN {
            best.truncate(MAX_CHILDREN - 1);
            best.insert(rank, candidate);
        }
    }
    best.into_iter().map(move |it| (it.token, ((it.logit - highest) / temperature).exp() * unit / total as f32))
}
