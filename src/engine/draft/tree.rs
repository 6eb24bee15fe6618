//! The tokens that have been proposed to follow a text, each with its chance of being written.

use super::acceptance::{Calibration, HitRate};
use crate::engine::sequence::Sequence;
use crate::kv::Token;
use crate::plan::MAX_TREE_ROWS;

/// The node of the last known token.
pub(super) const ROOT: usize = 0;
/// The most tokens that one pass can add to a reply beyond its first.
pub(in crate::engine) const MAX_DEPTH: usize = 32;
/// The most children that a model proposes for a node.
pub(super) const MAX_CHILDREN: usize = 8;
const MAX_NODES: usize = 1 + MAX_DEPTH + MAX_TREE_ROWS * MAX_CHILDREN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Lookup,
    Model,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Node {
    pub token: u32,
    pub parent: usize,
    pub depth: usize,
    /// The chance that the reply takes the whole path to it. [`GuessTree::rank`] sets it.
    pub chance: f32,
    /// What each source gave it after its parent, or 0.
    probabilities: [f32; 2],
    /// The chance of the step from its parent.
    step: f32,
    /// The child with the greatest `step`, or the root.
    likeliest_child: usize,
}

/// It also remembers how its sources have fared in this reply.
#[derive(Debug)]
pub(super) struct GuessTree {
    /// Each comes after its parent.
    nodes: Vec<Node>,
    /// The guesses, the likeliest first. Each comes after its parent here too.
    ranked: Vec<usize>,
    /// Whether only each node's likeliest child counts.
    is_chain: bool,
    /// Whether the model's guesses count for nothing, and are only watched to see how they would have fared.
    pub watches_model: bool,
    calibrations: [Calibration; 2],
    pub hit_rate: HitRate,
}

impl GuessTree {
    pub(super) fn new() -> Self {
        Self {
            nodes: Vec::with_capacity(MAX_NODES),
            ranked: Vec::with_capacity(MAX_NODES),
            is_chain: false,
            watches_model: false,
            calibrations: Default::default(),
            hit_rate: HitRate::default(),
        }
    }

    /// Leaves only the root.
    pub(super) fn restart(&mut self, is_chain: bool) {
        self.nodes.clear();
        self.nodes.push(Node { chance: 1.0, ..Node::default() });
        self.ranked.clear();
        self.is_chain = is_chain;
    }

    pub(super) fn node(&self, index: usize) -> &Node {
        &self.nodes[index]
    }

    fn child(&self, parent: usize, token: u32) -> Option<usize> {
        (parent + 1..self.nodes.len())
            .find(|&index| (self.nodes[index].parent, self.nodes[index].token) == (parent, token))
    }

    /// Returns the node, which another source may have proposed already.
    pub(super) fn add(&mut self, parent: usize, token: u32, source: Source, probability: f32) -> usize {
        let index = self.child(parent, token).unwrap_or_else(|| {
            self.nodes.push(Node { token, parent, depth: self.nodes[parent].depth + 1, ..Node::default() });
            self.nodes.len() - 1
        });
        let (node, chance) = (&mut self.nodes[index], self.calibrations[source as usize].chance(probability));
        node.probabilities[source as usize] = probability;
        if source == Source::Model && self.watches_model {
            return index;
        }
        // Two sources that agree are less likely to be wrong than either.
        node.step += (1.0 - node.step) * chance;
        if node.step > self.nodes[self.nodes[parent].likeliest_child].step {
            self.nodes[parent].likeliest_child = index;
        }
        index
    }

    pub(super) fn rank(&mut self) {
        self.ranked.clear();
        for index in 1..self.nodes.len() {
            let parent = self.nodes[self.nodes[index].parent];
            let counts = !self.is_chain || parent.likeliest_child == index;
            self.nodes[index].chance = if counts { parent.chance * self.nodes[index].step } else { 0.0 };
            if self.nodes[index].chance > 0.0 {
                self.ranked.push(index);
            }
        }
        let nodes = &self.nodes;
        self.ranked.sort_unstable_by(|&a, &b| nodes[b].chance.total_cmp(&nodes[a].chance).then(a.cmp(&b)));
    }

    /// The nodes of the likeliest guesses, at most so many, as they were last ranked.
    pub(super) fn best(&self, most: usize) -> &[usize] {
        &self.ranked[..most.min(self.ranked.len())]
    }

    /// Gives a sequence so many of the likeliest guesses. They go depth first, so the likeliest path lies where the cache would
    /// have it anyway, and each branch's likeliest path is in one piece.
    pub(super) fn hand_over(&self, guesses: usize, sequence: &mut Sequence) {
        sequence.guesses.clear();
        self.add_descendants(self.best(guesses), (ROOT, 0), sequence);
    }

    fn add_descendants(&self, chosen: &[usize], (node, row): (usize, usize), sequence: &mut Sequence) {
        for &child in chosen.iter().filter(|&&child| self.nodes[child].parent == node) {
            let own_row = sequence.guess(self.nodes[child].token, row);
            self.add_descendants(chosen, (child, own_row), sequence);
        }
    }

    /// Learns from the tokens that were `written` after the root, whether or not the guesses were verified.
    pub(super) fn learn(&mut self, written: &[Token]) {
        let mut parent = ROOT;
        for token in written {
            let (mut highest, mut first_was_right) = (0.0, false);
            for node in self.nodes[parent + 1..].iter().filter(|node| node.parent == parent) {
                for (calibration, &probability) in self.calibrations.iter_mut().zip(&node.probabilities) {
                    if probability > 0.0 {
                        calibration.record(probability, node.token == token.id);
                    }
                }
                if node.probabilities[Source::Model as usize] > highest {
                    (highest, first_was_right) = (node.probabilities[Source::Model as usize], node.token == token.id);
                }
            }
            let child = self.child(parent, token.id);
            if highest > 0.0 {
                let was_named = child.is_some_and(|it| self.nodes[it].probabilities[Source::Model as usize] > 0.0);
                self.hit_rate.record(first_was_right, was_named);
            }
            let Some(child) = child else { return };
            parent = child;
        }
    }
}

#[test]
fn the_likeliest_guesses_go_depth_first_and_a_chain_keeps_one_path() {
    let rows = |is_chain, guesses| {
        let (mut tree, mut sequence) = (GuessTree::new(), Sequence::new(Vec::new(), crate::kv::Scope::Common, 0));
        tree.restart(is_chain);
        let [second, first] =
            [(20, 0.3), (10, 0.6)].map(|(token, chance)| tree.add(ROOT, token, Source::Model, chance));
        tree.add(second, 21, Source::Model, 0.9);
        tree.add(first, 11, Source::Model, 0.1);
        tree.add(first, 12, Source::Model, 0.2);
        tree.add(first, 12, Source::Lookup, 0.2);
        tree.rank();
        tree.hand_over(guesses, &mut sequence);
        sequence.guesses.iter().map(|guess| (guess.token, guess.parent)).collect::<Vec<_>>()
    };
    assert_eq!(rows(false, 3), [(10, 0), (20, 0), (21, 2)]);
    assert_eq!(rows(false, 9), [(10, 0), (12, 1), (11, 1), (20, 0), (21, 4)]);
    assert_eq!(rows(true, 9), [(10, 0), (12, 1)]);
}

#[test]
fn a_drafter_that_keeps_missing_is_only_watched_until_it_names_a_token_again() {
    let mut tree = GuessTree::new();
    let offered = [1, 1, 1, 1, 20, 1, 1, 1, 10, 10].map(|written| {
        tree.restart(false);
        tree.watches_model = tree.hit_rate.is_doubtful();
        tree.add(ROOT, 10, Source::Model, 0.9);
        tree.add(ROOT, 20, Source::Model, 0.05);
        tree.add(ROOT, 30, Source::Lookup, 0.5);
        tree.rank();
        tree.learn(&[Token::exact(written)]);
        tree.best(9).len()
    });
    assert_eq!(offered, [3, 3, 1, 1, 1, 3, 3, 3, 1, 3]);
}
