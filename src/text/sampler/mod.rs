//! Chooses the next token from a row of logits, without allocating.

use std::cmp::Ordering;
use std::collections::VecDeque;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg32;

use super::Sampling;
use crate::{Error, Result};

/// How many of the latest tokens the penalties look at.
const PENALTY_WINDOW: usize = 64;

/// Logits tested at once, with no branch, so that the test compiles to SIMD.
const BLOCK: usize = 32;

#[derive(Clone, Copy, Debug)]
struct Candidate {
    token: u32,
    logit: f32,
}

impl Candidate {
    /// A total order, so that no result depends on how the standard library sorts.
    fn likeliest_first(&self, other: &Self) -> Ordering {
        // Adding zero turns -0 into +0, which `total_cmp` would tell apart.
        (other.logit + 0.0).total_cmp(&(self.logit + 0.0)).then(self.token.cmp(&other.token))
    }
}

/// The state of one reply's sampling.
#[derive(Debug)]
pub(crate) struct Sampler {
    settings: Sampling,
    random: Pcg32,
    recent: VecDeque<u32>,
    /// The logits after penalties and bans: [vocabulary].
    logits: Vec<f32>,
    candidates: Vec<Candidate>,
    /// One for each candidate: its probability over that of the likeliest.
    weights: Vec<f32>,
}

impl Sampler {
    /// `vocabulary` is the length of a row of logits, which may exceed the tokenizer's.
    pub(crate) fn new(settings: &Sampling, vocabulary: usize) -> Result<Self> {
        settings.validate()?;
        Ok(Self {
            settings: settings.clone(),
            random: Pcg32::seed_from_u64(settings.seed.unwrap_or_else(rand::random)),
            recent: VecDeque::with_capacity(PENALTY_WINDOW),
            logits: vec![0.0; vocabulary],
            candidates: Vec::with_capacity(vocabulary),
            weights: Vec::with_capacity(vocabulary),
        })
    }

    /// Enters a token in the penalties' window. Call it for the prompt's tokens and for each sampled one.
    pub(crate) fn observe(&mut self, token: u32) {
        if self.recent.len() == PENALTY_WINDOW {
            self.recent.pop_front();
        }
        self.recent.push_back(token);
    }

    /// Chooses a token that is not in `banned`.
    pub(crate) fn sample(&mut self, logits: &[f32], banned: &[u32]) -> Result<u32> {
        if logits.len() != self.logits.len() {
            let (given, vocabulary) = (logits.len(), self.logits.len());
            return Err(Error::InvalidInput(format!("{given} logits were given for a vocabulary of {vocabulary}")));
        }
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return Err(Error::NotFinite);
        }
        self.logits.copy_from_slice(logits);
        self.penalise(logits);
        for &token in banned {
            if let Some(logit) = self.logits.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }

        let Sampling { temperature, top_k, .. } = self.settings;
        self.keep_top_k(if temperature == 0.0 { 1 } else { top_k });
        let Some(best) = self.candidates.iter().copied().min_by(Candidate::likeliest_first) else {
            return Err(Error::InvalidInput("every token is banned, so none can be chosen".into()));
        };
        if self.candidates.len() == 1 {
            return Ok(best.token);
        }
        self.keep_top_p_and_min_p(best.logit);

        let total = self.weigh(best.logit, temperature);
        let point = total * (f64::from(self.random.next_u32()) + 0.5) / 2f64.powi(32);
        Ok(self.candidates[self.reach(point)].token)
    }

    /// Starts from `original` each time, so a token that is in the window twice is not penalised twice over.
    fn penalise(&mut self, original: &[f32]) {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        if (repeat_penalty, presence_penalty, frequency_penalty) == (1.0, 0.0, 0.0) {
            return;
        }
        for &token in &self.recent {
            let Some(&logit) = original.get(token as usize) else { continue };
            let count = self.recent.iter().filter(|&&other| other == token).count() as f32;
            let scaled = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
            // Extreme settings must not make an infinity, nor a NaN out of two.
            let finite = |value: f32| value.clamp(f32::MIN, f32::MAX);
            self.logits[token as usize] = finite(finite(scaled) - (count * frequency_penalty + presence_penalty));
        }
    }

    /// Fills `candidates` with the `k` likeliest tokens that are not banned, or with all of them if `k` is 0.
    fn keep_top_k(&mut self, k: usize) {
        let k = if k == 0 { self.logits.len() } else { k.min(self.logits.len()) };
        let candidates = &mut self.candidates;
        candidates.clear();
        // The k-th best logit so far: it soon rises so high that nearly every block is skipped.
        let mut bar = f32::NEG_INFINITY;
        for (block, first) in self.logits.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
            if !block.iter().fold(false, |any, &logit| any | (logit > bar)) {
                continue;
            }
            let block = block.iter().zip(first..).map(|(&logit, token)| Candidate { token, logit });
            candidates.extend(block.filter(|candidate| candidate.logit > bar));
            if candidates.len() >= 2 * k {
                bar = candidates.select_nth_unstable_by(k - 1, Candidate::likeliest_first).1.logit;
                candidates.truncate(k);
            }
        }
        if k < self.logits.len() {
            candidates.sort_unstable_by(Candidate::likeliest_first);
            candidates.truncate(k);
        }
    }

    /// Both cuts see the probabilities at temperature 1, and both keep the likeliest token.
    fn keep_top_p_and_min_p(&mut self, best: f32) {
        let Sampling { top_p, min_p, .. } = self.settings;
        let total = self.weigh(best, 1.0);
        // Tokens lighter than this cannot together make up the tail that top-p drops, so they need no sorting.
        let surely_in_tail = (1.0 - f64::from(top_p)) * total / self.candidates.len() as f64;
        let floor = min_p.max(surely_in_tail as f32).min(1.0);
        let mut weights = self.weights.iter();
        self.candidates.retain(|_| weights.next().is_some_and(|&weight| weight >= floor));
        if top_p < 1.0 {
            self.candidates.sort_unstable_by(Candidate::likeliest_first);
            self.weigh(best, 1.0);
            self.candidates.truncate(self.reach(f64::from(top_p) * total) + 1);
        }
    }

    /// Sets `weights`, and returns their sum.
    fn weigh(&mut self, best: f32, temperature: f32) -> f64 {
        self.weights.clear();
        self.weights.extend(self.candidates.iter().map(|candidate| exp((candidate.logit - best) / temperature)));
        self.weights.iter().copied().map(f64::from).sum()
    }

    /// The first candidate at which the running sum of weights reaches `target`, or else the last.
    fn reach(&self, target: f64) -> usize {
        let mut sum = 0.0;
        let reached = self.weights.iter().position(|&weight| {
            sum += f64::from(weight);
            sum >= target
        });
        reached.unwrap_or(self.weights.len() - 1)
    }
}

/// e^x for x ≤ 0. `f32::exp` differs between platforms in its last bits, which would change a seeded draw; sums and
/// products do not.
fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves it in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // From here down, the exponent field built below is 0, and so is the result.
    const UNDERFLOW: f32 = -127.0;
    let power = (x * std::f32::consts::LOG2_E).max(UNDERFLOW);
    let rounded = power + ROUNDER;
    let rest = (power - (rounded - ROUNDER)) * std::f32::consts::LN_2;
    let taylor = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let scale = f32::from_bits((rounded.to_bits() + 127) << 23);
    scale * taylor.iter().fold(1.0 / 720.0, |sum, term| sum * rest + term)
}
