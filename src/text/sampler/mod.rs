//! Chooses the next token from a row of logits, without allocating.

use std::cmp::{Ordering, Reverse};
use std::collections::VecDeque;

use rand::{Rng, SeedableRng};
use rand_pcg::Pcg32;

use super::Sampling;
use crate::{Error, Result};

/// How many of the latest tokens the penalties look at.
pub(crate) const PENALTY_WINDOW: usize = 64;

/// Logits tested at once, with no branch, so that the test compiles to SIMD.
const BLOCK: usize = 32;

/// The list of top-k logits holds at least this many of the highest logits, or all of them.
pub(crate) const TOP_K_LOGITS: usize = 128;

#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Candidate {
    /// A total order, so that no result depends on how the standard library sorts.
    pub(crate) fn likeliest_first(&self, other: &Self) -> Ordering {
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
    /// Each candidate's probability, over that of the likeliest.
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

        let top_k = self.top_k();
        let (best, total) =
            if (1..logits.len()).contains(&top_k) { self.gather_top_k(top_k) } else { self.gather_likely() };
        self.draw(best, total)
    }

    /// Whether the tokens that can be drawn are sure to be among the top-k logits.
    pub(crate) fn top_k_suffices(&self, banned: &[u32]) -> bool {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        let only_lowers = repeat_penalty >= 1.0 && presence_penalty >= 0.0 && frequency_penalty >= 0.0;
        let lowered = banned.len() + if self.penalises() { PENALTY_WINDOW } else { 0 };
        only_lowers && (1..self.logits.len()).contains(&self.top_k()) && self.top_k() + lowered <= TOP_K_LOGITS
    }

    /// Chooses the token that `sample` would, from the top-k logits in any order.
    pub(crate) fn sample_among(&mut self, top_logits: &[Candidate], banned: &[u32]) -> Result<u32> {
        self.candidates.clear();
        for &Candidate { token, logit } in top_logits.iter().filter(|it| !banned.contains(&it.token)) {
            self.candidates.push(Candidate { token, logit: self.penalised(token, logit) });
        }
        let (best, total) = self.keep_top_k(self.top_k());
        self.draw(best, total)
    }

    fn top_k(&self) -> usize {
        if self.settings.temperature == 0.0 { 1 } else { self.settings.top_k }
    }

    /// Draws one of `candidates`, given the best logit and the sum of their weights.
    fn draw(&mut self, best: f32, total: f64) -> Result<u32> {
        match self.candidates[..] {
            [] => return Err(Error::InvalidInput("every token is banned, so none can be chosen".into())),
            [only] => return Ok(only.token),
            _ => {}
        }
        self.keep_top_p_and_min_p(best, total);

        let total = self.weigh(best, self.settings.temperature);
        let point = total * (f64::from(self.random.next_u32()) + 0.5) / 2f64.powi(32);
        Ok(self.candidates[self.reach(point)].token)
    }

    /// Starts from `original` each time, so a token that is in the window twice is not penalised twice over.
    fn penalise(&mut self, original: &[f32]) {
        for &token in &self.recent {
            if let Some(&logit) = original.get(token as usize) {
                self.logits[token as usize] = self.penalised(token, logit);
            }
        }
    }

    fn penalises(&self) -> bool {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        (repeat_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0)
    }

    fn penalised(&self, token: u32, logit: f32) -> f32 {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.settings;
        let count = if self.penalises() { self.recent.iter().filter(|&&other| other == token).count() } else { 0 };
        if count == 0 {
            return logit;
        }
        let scaled = if logit > 0.0 { logit / repeat_penalty } else { logit * repeat_penalty };
        // Extreme settings must not make an infinity, nor a NaN out of two.
        let finite = |value: f32| value.clamp(f32::MIN, f32::MAX);
        finite(finite(scaled) - (count as f32 * frequency_penalty + presence_penalty))
    }

    /// Fills `candidates` with the `k` likeliest tokens. Returns the best logit, and the sum of their weights.
    fn gather_top_k(&mut self, k: usize) -> (f32, f64) {
        let candidates = &mut self.candidates;
        candidates.clear();
        // The k-th best logit so far: it soon rises so high that nearly every block is skipped.
        let mut bar = f32::NEG_INFINITY;
        for (block, first) in self.logits.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
            gather_above(bar, block, first, candidates);
            if candidates.len() >= 2 * k {
                bar = candidates.select_nth_unstable_by(k - 1, Candidate::likeliest_first).1.logit;
                candidates.truncate(k);
            }
        }
        self.keep_top_k(k)
    }

    fn keep_top_k(&mut self, k: usize) -> (f32, f64) {
        let candidates = &mut self.candidates;
        candidates.sort_unstable_by(Candidate::likeliest_first);
        candidates.truncate(k);
        let best = candidates.first().map_or(f32::NEG_INFINITY, |best| best.logit);
        (best, self.weigh(best, 1.0))
    }

    /// Fills `candidates` with the tokens that may survive top-p and min-p. Returns the best logit and, if top-p needs
    /// it, the sum of all tokens' weights.
    fn gather_likely(&mut self) -> (f32, f64) {
        let Sampling { top_p, min_p, .. } = self.settings;
        let best = fold_lanes(&self.logits, f32::NEG_INFINITY, |best, logit| if logit > best { logit } else { best });
        let best = best.into_iter().fold(f32::NEG_INFINITY, f32::max);
        let total =
            if top_p < 1.0 { sum(&fold_lanes(&self.logits, 0.0, |sum, logit| sum + exp(logit - best))) } else { 0.0 };
        // Tokens lighter than this cannot together make up the tail that top-p drops.
        let surely_in_tail = (1.0 - top_p) * total as f32 / self.logits.len() as f32;
        // The slack leaves the last word to the cuts, so that `ln` need not be the same on every platform.
        let bar = (best + min_p.max(surely_in_tail).ln() - 0.01).next_down();
        self.candidates.clear();
        for (block, first) in self.logits.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
            gather_above(bar, block, first, &mut self.candidates);
        }
        (best, total)
    }

    /// Both cuts see the weights at temperature 1, which add up to `total`, and both keep the likeliest token.
    fn keep_top_p_and_min_p(&mut self, best: f32, total: f64) {
        let Sampling { top_p, min_p, .. } = self.settings;
        if min_p > 0.0 {
            self.candidates.retain(|candidate| exp(candidate.logit - best) >= min_p);
        }
        if top_p < 1.0 {
            self.weigh(best, 1.0);
            let (lightest, mut ties) = nucleus(&mut self.weights, f64::from(top_p) * total);
            self.weigh(best, 1.0);
            let mut weights = self.weights.iter();
            self.candidates.retain(|_| match weights.next().map(|weight| weight.total_cmp(&lightest)) {
                Some(Ordering::Equal) if ties > 0 => {
                    ties -= 1;
                    true
                }
                order => order == Some(Ordering::Greater),
            });
        }
    }

    /// Sets `weights`, and returns their sum.
    fn weigh(&mut self, best: f32, temperature: f32) -> f64 {
        self.weights.clear();
        self.weights.extend(self.candidates.iter().map(|candidate| exp((candidate.logit - best) / temperature)));
        sum(&self.weights)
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

/// Appends the tokens of `block`, which starts at token `first`, whose logits are above `bar`.
fn gather_above(bar: f32, block: &[f32], first: u32, candidates: &mut Vec<Candidate>) {
    if block.iter().fold(false, |any, &logit| any | (logit > bar)) {
        let block = block.iter().zip(first..).map(|(&logit, token)| Candidate { token, logit });
        candidates.extend(block.filter(|candidate| candidate.logit > bar));
    }
}

/// Finds the fewest `weights` that add up to `wanted`, by halving instead of sorting. Returns the lightest of them, and
/// how many of them have just that weight. Reorders `weights`, which must not be empty.
fn nucleus(weights: &mut [f32], mut wanted: f64) -> (f32, usize) {
    let (mut start, mut end) = (0, weights.len());
    while end - start > 1 {
        let half = (end - start) / 2;
        let (heavier, ..) = weights[start..end].select_nth_unstable_by_key(half, |weight| Reverse(weight.to_bits()));
        let mass = sum(heavier);
        if mass >= wanted {
            end = start + half;
        } else {
            wanted -= mass;
            start += half;
        }
    }
    (weights[start], weights[..end].iter().filter(|&&weight| weight == weights[start]).count())
}

fn sum(weights: &[f32]) -> f64 {
    fold_lanes(weights, 0.0, |sum, weight| sum + f64::from(weight)).iter().sum()
}

/// Folds every `BLOCK`-th value into one lane: a fixed order that compiles to SIMD.
fn fold_lanes<T: Copy>(values: &[f32], start: T, step: impl Fn(T, f32) -> T) -> [T; BLOCK] {
    let mut lanes = [start; BLOCK];
    let (blocks, rest) = values.as_chunks::<BLOCK>();
    let mut fold = |block: &[f32]| lanes.iter_mut().zip(block).for_each(|(lane, &value)| *lane = step(*lane, value));
    blocks.iter().for_each(|block| fold(block));
    fold(rest);
    lanes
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
    let scale = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    scale * taylor.iter().fold(1.0 / 720.0, |sum, term| sum * rest + term)
}

#[cfg(test)]
mod tests;
