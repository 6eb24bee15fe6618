//! RoPE frequencies, and the ways in which they are scaled for a longer context.

use std::f64::consts::TAU;
use std::path::Path;

use super::checks::first_attention;
use super::{LayerSpec, Mixer, RopeSpec};
use crate::Result;

pub(super) const DEFAULT_BASE: f64 = 10_000.0;

/// What a model's settings for RoPE come to.
pub(super) struct Rope {
    pub spec: RopeSpec,
    /// The context that the scaling is meant for, or 0 if it does not say.
    pub context: usize,
}

impl Rope {
    pub(super) fn new(frequencies: Vec<f32>) -> Self {
        Self { spec: RopeSpec::new(frequencies), context: 0 }
    }

    /// Records that RoPE turns only the first `rotated` values of a head. The frequencies must have been made for those.
    pub(super) fn over(self, rotated: usize) -> Self {
        Self { spec: RopeSpec { rotated, ..self.spec }, ..self }
    }

    /// For a model that learned its positions.
    pub(super) fn none(head_size: usize) -> Self {
        Self::new(vec![0.0; head_size / 2])
    }
}

/// The sizes of the heads that a model's tables of rotations serve.
pub(super) struct RotarySizes {
    pub main: usize,
    /// That of the layers with a sliding window, if there are any.
    pub window: Option<usize>,
    /// Whether any layer has RoPE.
    pub rotates: bool,
}

impl RotarySizes {
    pub(super) fn of(path: &Path, layers: &[LayerSpec]) -> Result<Self> {
        let (mut full, mut window, mut rotates) = (None, None, false);
        for layer in layers {
            match layer.mixer {
                Mixer::Attention(spec) => {
                    let size = if spec.window.is_some() { &mut window } else { &mut full };
                    size.get_or_insert(spec.head_size);
                    rotates |= spec.has_rope;
                }
                Mixer::Latent(spec) => (full, rotates) = (Some(spec.rope_size), true),
                Mixer::DeltaNet(_) | Mixer::Mamba(_) | Mixer::None => {}
            }
        }
        Ok(Self { main: full.unwrap_or(first_attention(path, layers)?.head_size), window, rotates })
    }
}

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

/// YaRN (Peng et al., 2023): as Llama 3's, but blended by the number of the pair, and with sharper attention.
pub(super) struct Yarn {
    pub factor: f64,
    pub original_context: f64,
    /// Turns in the original context, past which a pair is left alone, and short of which it is fully stretched.
    pub fast_turns: f64,
    pub slow_turns: f64,
    /// Whether the blend begins and ends on whole pairs.
    pub truncates: bool,
    pub scale: f64,
}

impl Yarn {
    pub(super) const FAST_TURNS: f64 = 32.0;
    pub(super) const SLOW_TURNS: f64 = 1.0;

    /// The paper's scale has a `weight` of 1.
    pub(super) fn scale(factor: f64, weight: f64) -> f64 {
        1.0 + 0.1 * weight * factor.max(1.0).ln()
    }

    pub(super) fn divisor(&self, pair: usize, rotated: usize, base: f64) -> f64 {
        let pair_with = |turns: f64| rotated as f64 / 2.0 * (self.original_context / (turns * TAU)).log(base);
        let (first, last) = (pair_with(self.fast_turns), pair_with(self.slow_turns));
        let (first, last) = if self.truncates { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(rotated as f64 - 1.0));
        let stretched = ((pair as f64 - first) / if first == last { 1e-3 } else { last - first }).clamp(0.0, 1.0);
        1.0 / (1.0 - stretched + stretched / self.factor)
    }

    pub(super) fn rope(&self, frequencies: Vec<f32>) -> Rope {
        Rope {
            spec: RopeSpec { scale: self.scale as f32, ..Rope::new(frequencies).spec },
            context: (self.factor * self.original_context) as i32 as usize,
        }
    }
}
