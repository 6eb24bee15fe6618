//! One reply's sources of guesses, and what it has learned of them.

use super::drafter::{Aim, Drafter};
use super::lookup::Lookup;
use super::model::ModelDrafter;
use super::tree::{GuessTree, MAX_DEPTH};
use crate::Result;
use crate::engine::sequence::Sequence;
use crate::engine::step::Engine;
use crate::plan::{MAX_TREE_ROWS, best_size};

/// While guessing loses, trials of the drafter take at most this share of a reply's time.
const TRIAL_SHARE: f64 = 0.01;
/// The fewest tokens that a drafter's pass must be expected to add, where `--draft-rows` fixes the size of the tree.
const LEAST_GAIN: f32 = 0.01;

/// What limits one reply's guesses in the next pass.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// The replies that share the pass.
    pub replies: usize,
    /// The most rows that this one may have, with its last known token.
    pub rows: usize,
    /// The most tokens that it may still write.
    pub tokens: usize,
}

#[derive(Debug)]
pub(in crate::engine) struct Guesser {
    pub(super) tree: GuessTree,
    /// `None` once the drafter has failed.
    model: Option<ModelDrafter>,
    /// The passes that go by before the drafter is tried again.
    rest: usize,
    /// The length of the text when the tree was made, until what followed has been learned.
    root_length: Option<usize>,
}

impl Guesser {
    /// The most tokens that one pass can add to a reply.
    pub(in crate::engine) const MOST_TOKENS: usize = 1 + MAX_DEPTH;

    /// Makes the guesser of a reply that is sampled at this `temperature`.
    pub(in crate::engine) fn new(temperature: f32) -> Self {
        Self { tree: GuessTree::new(), model: Some(ModelDrafter::new(temperature)), rest: 0, root_length: None }
    }

    /// Comes before each of the reply's passes, and of its prompt's.
    pub(in crate::engine) fn keep_up(&mut self, engine: &mut Engine, sequence: &mut Sequence) {
        self.with_model(|model, _| model.keep_up(engine, sequence));
    }

    /// Makes and ranks the tree. Returns the time that the reply is expected to take for each token.
    pub(super) fn propose(&mut self, engine: &mut Engine, sequence: &mut Sequence, room: Room) -> f64 {
        let (plan, length) = (engine.runner.plan(), sequence.tokens.len());
        let branches = |engine: &Engine| engine.runner.plan().costs.has_branches;
        self.tree.restart(!branches(engine) || !engine.drafter.as_deref().is_none_or(branches));
        self.root_length = Some(length);

        let mut seconds_per_token = plan.costs.seconds(room.replies, length) / room.replies as f64;
        let whole = Aim { guesses: room.rows - 1, depth: (room.tokens - 1).min(MAX_DEPTH), least_gain: LEAST_GAIN };
        let mut model_aim = engine.drafter.as_ref().map(|_| whole);
        if let Some(drafter) = engine.drafter.as_ref().filter(|_| plan.guessing.rows.is_none()) {
            let (costs, hit_rate) = (&drafter.runner.plan().costs, self.tree.hit_rate.get().into());
            let size = best_size([&plan.costs, costs], hit_rate, (room.replies, length), room.replies * room.rows);
            self.tree.watches_model = self.tree.hit_rate.is_doubtful();
            if !self.tree.watches_model {
                seconds_per_token = size.seconds_per_token;
            }
            let least_gain = costs.seconds((size.rows / 8).max(1), length) / seconds_per_token;
            model_aim = Some(Aim { guesses: size.rows - 1, least_gain: least_gain as f32, ..whole });
            let is_on_trial = size.rows == 1 || self.tree.watches_model;
            if is_on_trial && self.rest > 0 {
                self.rest -= 1;
                model_aim = None;
            } else {
                let to_repay = if size.rows == 1 { (least_gain / TRIAL_SHARE) as usize } else { 0 };
                self.rest = to_repay.max(self.tree.hit_rate.rest());
            }
        }
        if whole.depth == 0 || whole.guesses == 0 {
            return seconds_per_token;
        }
        if plan.guessing.looks_up {
            Lookup.propose(engine, sequence, whole, &mut self.tree).expect("looking up cannot fail");
        }
        if let Some(aim) = model_aim {
            self.with_model(|model, tree| model.propose(engine, sequence, aim, tree));
        }
        self.tree.rank();
        seconds_per_token
    }

    /// Follows each pass, once the sequence has kept the path to this `row` of its guesses.
    pub(in crate::engine) fn learn(&mut self, engine: &Engine, sequence: &Sequence, row: usize) {
        if let Some(length) = self.root_length.take() {
            let was_doubtful = self.tree.hit_rate.is_doubtful();
            self.tree.learn(&sequence.tokens[length..]);
            if was_doubtful && !self.tree.hit_rate.is_doubtful() {
                self.rest = 0;
            }
        }
        let has_mtp_head = engine.drafter.is_some() && engine.runner.plan().guessing.has_mtp_head();
        if let Some(model) = self.model.as_mut().filter(|_| has_mtp_head) {
            let path: arrayvec::ArrayVec<_, MAX_TREE_ROWS> = sequence.path_back_from(row).collect();
            let chunk = sequence.root_row + 1 - sequence.chunk.len()..=sequence.root_row;
            let rows = chunk.chain(path.iter().rev().map(|row| sequence.root_row + row));
            model.remember(&engine.runner, sequence.chunk.start, rows);
        }
    }

    /// The reply needs no drafter, so it goes on without one that fails. A fault of the device shows in its own pass.
    fn with_model(&mut self, work: impl FnOnce(&mut ModelDrafter, &mut GuessTree) -> Result<()>) {
        if let Some(Err(error)) = self.model.as_mut().map(|model| work(model, &mut self.tree)) {
            log::warn!("a reply goes on without its drafter: {error}");
            self.model = None;
        }
    }
}
