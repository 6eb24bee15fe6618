//! The rotations of queries and keys. Each token has a row of them, which holds every table that the model's layers use.

use super::{AttentionSpec, Config, Mixer};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RopeSpec {
    /// Radians a position for each pair `(2 i, 2 i + 1)` of a head, or zero for a pair that does not turn.
    /// Files that pair the two halves of a head are reordered on load, so one rotation serves all.
    pub frequencies: Vec<f32>,
    /// What the pairs that turn are multiplied by.
    pub scale: f32,
    /// How many of a head's first values belong to pairs that turn.
    pub rotated: usize,
    pub long: Option<LongRope>,
    pub temperature: Option<QueryTemperature>,
}

/// The frequencies that replace the usual ones, at every position, in a text of more than `original_context` tokens.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LongRope {
    pub original_context: usize,
    pub frequencies: Vec<f32>,
}

/// Multiplies queries by `1 + beta ln(1 + floor(position / span))`, which keeps attention sharp in a long text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QueryTemperature {
    pub beta: f32,
    pub span: usize,
}

/// Where a layer's table lies in each token's row of rotations. It counts pairs of floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RotationLayout {
    pub pitch: usize,
    pub first_pair: usize,
    /// Whether the table is followed by a pair whose first float multiplies the queries.
    pub has_query_factor: bool,
}

impl RopeSpec {
    pub(crate) fn new(frequencies: Vec<f32>) -> Self {
        Self { rotated: 2 * frequencies.len(), frequencies, scale: 1.0, long: None, temperature: None }
    }

    /// The pairs of floats that `rotations` writes.
    fn pairs(&self) -> usize {
        self.frequencies.len() + usize::from(self.temperature.is_some())
    }

    /// Writes the `[cos, sin]` of each pair of a head at `position`, and then any factor of the queries.
    pub(crate) fn rotations(&self, position: usize, is_long: bool, out: &mut [[f32; 2]]) {
        let frequencies = self.long.as_ref().filter(|_| is_long).map_or(&self.frequencies, |long| &long.frequencies);
        for (frequency, rotation) in frequencies.iter().zip(&mut *out) {
            let (sin, cos) = (position as f64 * f64::from(*frequency)).sin_cos();
            let scale = if *frequency == 0.0 { 1.0 } else { self.scale };
            *rotation = [cos as f32 * scale, sin as f32 * scale];
        }
        if let Some(QueryTemperature { beta, span }) = self.temperature {
            out[frequencies.len()] = [1.0 + beta * ((position / span) as f32).ln_1p(), 0.0];
        }
    }
}

impl Config {
    /// The pairs of floats in a token's row of rotations.
    pub(crate) fn rotation_pairs(&self) -> usize {
        self.rope.pairs() + self.window_rope.as_ref().map_or(0, RopeSpec::pairs)
    }

    /// Writes the row of rotations of a token at `position`. `is_long` says whether its text takes any [`LongRope`].
    pub(crate) fn rotations(&self, position: usize, is_long: bool, out: &mut [[f32; 2]]) {
        let (main, rest) = out.split_at_mut(self.rope.pairs());
        self.rope.rotations(position, is_long, main);
        if let Some(rope) = &self.window_rope {
            rope.rotations(position, is_long, rest);
        }
    }

    /// The table of a layer with this attention, and where it starts in a row of rotations.
    pub(crate) fn rope_of(&self, spec: AttentionSpec) -> (&RopeSpec, usize) {
        match &self.window_rope {
            Some(rope) if spec.window.is_some() => (rope, self.rope.pairs()),
            _ => (&self.rope, 0),
        }
    }

    /// `None` for a mixer that rotates nothing.
    pub(crate) fn rotation_layout(&self, mixer: Mixer) -> Option<RotationLayout> {
        let (rope, first_pair) = match mixer {
            Mixer::Attention(spec) if spec.has_rope => self.rope_of(spec),
            Mixer::Latent(_) => (&self.rope, 0),
            _ => return None,
        };
        Some(RotationLayout { pitch: self.rotation_pairs(), first_pair, has_query_factor: rope.temperature.is_some() })
    }
}
