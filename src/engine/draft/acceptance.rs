//! How often one reply's guesses have been right of late.

use crate::plan::USUAL_HIT_RATE;

/// Where the bins of probability end, but for the last.
const BIN_ENDS: [f32; 4] = [0.05, 0.2, 0.5, 0.8];
/// What is left of a count after each further trial.
const DECAY: f32 = 0.98;
/// How many hits are taken as expected and seen before any trial, in a bin; and how many trials of a first choice.
const PRIOR_HITS: f32 = 1.5;
const PRIOR_TRIALS: f32 = 4.0;
/// How many tokens running a drafter may fail to name among all of its choices before it is doubted. It is one fewer at first.
const MOST_MISSES: usize = 3;
/// The most times that the rest between a doubtful drafter's trials doubles.
const MOST_DOUBLINGS: usize = 6;
/// No guess is certain, so a chain is never worth its rows for ever.
const MOST_CHANCE: f32 = 0.98;

/// Turns the probabilities that a source gives into chances. A drafter may be too sure or too shy, and a greedy reply takes its
/// first choice more often than it says.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Calibration {
    bins: [Bin; BIN_ENDS.len() + 1],
}

/// The recent guesses whose probabilities lay in one range.
#[derive(Clone, Copy, Debug, Default)]
struct Bin {
    hits: f32,
    /// The sum of their probabilities.
    expected: f32,
}

fn bin(probability: f32) -> usize {
    BIN_ENDS.partition_point(|&end| end <= probability)
}

impl Calibration {
    pub(super) fn chance(&self, probability: f32) -> f32 {
        let Bin { hits, expected } = self.bins[bin(probability)];
        (probability * (hits + PRIOR_HITS) / (expected + PRIOR_HITS)).min(MOST_CHANCE)
    }

    pub(super) fn record(&mut self, probability: f32, was_right: bool) {
        let Bin { hits, expected } = &mut self.bins[bin(probability)];
        *hits = DECAY * *hits + f32::from(was_right);
        *expected = DECAY * *expected + probability;
    }
}

/// How often a drafter's first choice is right, and whether it has lost the thread.
#[derive(Clone, Copy, Debug)]
pub(super) struct HitRate {
    hits: f32,
    trials: f32,
    /// The tokens running that it has failed to name.
    misses: usize,
}

impl Default for HitRate {
    fn default() -> Self {
        Self { hits: USUAL_HIT_RATE as f32 * PRIOR_TRIALS, trials: PRIOR_TRIALS, misses: 1 }
    }
}

impl HitRate {
    pub(super) fn get(self) -> f32 {
        self.hits / self.trials
    }

    /// Averages take dozens of passes to give up on a drafter, and a wide pass of wrong guesses costs two plain ones.
    pub(super) fn is_doubtful(self) -> bool {
        self.misses >= MOST_MISSES
    }

    /// The passes that a doubtful drafter sits out after its next trial. They double with each further miss.
    pub(super) fn rest(self) -> usize {
        (1 << self.misses.saturating_sub(MOST_MISSES).min(MOST_DOUBLINGS)) - 1
    }

    pub(super) fn record(&mut self, first_was_right: bool, any_was_right: bool) {
        self.misses = if any_was_right { 0 } else { self.misses + 1 };
        self.hits = DECAY * self.hits + f32::from(first_was_right);
        self.trials = DECAY * self.trials + 1.0;
    }
}

#[test]
fn a_drafter_rests_longer_after_each_miss_and_not_at_all_after_a_hit() {
    let mut hit_rate = HitRate::default();
    let rests = [false, false, false, false, false, false, false, false, false, true].map(|was_named| {
        hit_rate.record(false, was_named);
        hit_rate.rest()
    });
    assert_eq!(rests, [0, 0, 1, 3, 7, 15, 31, 63, 63, 0]);
}

#[test]
fn chances_follow_what_happens_and_each_bin_learns_apart() {
    let mut calibration = Calibration::default();
    assert_eq!(calibration.chance(0.3), 0.3);
    for trial in 0..200 {
        calibration.record(0.3, trial % 5 < 3);
        calibration.record(0.9, false);
    }
    assert!((calibration.chance(0.3) - 0.6).abs() < 0.06 && calibration.chance(0.9) < 0.04);
    assert_eq!(calibration.chance(0.1), 0.1);
}
