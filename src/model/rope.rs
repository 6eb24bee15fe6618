//! RoPE frequencies, with every kind of scaling that is only a change of frequency.

use std::f64::consts::TAU;

pub(super) const DEFAULT_BASE: f64 = 10_000.0;

/// One frequency for each pair of a head, divided by `divisor(pair, frequency)`. Pairs past the
/// first `rotated` values get zero, which leaves them as they are.
pub(super) fn frequencies(
    head_size: usize,
    rotated: usize,
    base: f64,
    divisor: impl Fn(usize, f64) -> f64,
) -> Vec<f32> {
    let frequency = |pair: usize| {
        let plain = base.powf(-2.0 * pair as f64 / rotated as f64);
        (plain / divisor(pair, plain)) as f32
    };
    (0..head_size / 2).map(|pair| if pair < rotated / 2 { frequency(pair) } else { 0.0 }).collect()
}

/// Llama 3's scaling: slow rotations are stretched, fast ones are not, and those between are blended.
pub(super) struct Llama3Scaling {
    pub factor: f64,
    /// A pair that turns fewer times than this in the original context is fully stretched.
    pub low_turns: f64,
    /// A pair that turns more times than this is left alone.
    pub high_turns: f64,
    pub original_context: f64,
}

impl Llama3Scaling {
    pub(super) fn divisor(&self, frequency: f64) -> f64 {
        let turns = self.original_context * frequency / TAU;
        let kept = ((turns - self.low_turns) / (self.high_turns - self.low_turns)).clamp(0.0, 1.0);
        1.0 / (kept + (1.0 - kept) / self.factor)
    }
}
