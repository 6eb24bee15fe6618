//! Sketches: each gate and up row at one bit a weight, which is enough to rank a token's neurons.
//!
//! The bits stand for the rows as seen by an input that was centred, scaled and [rotated](rotate).

use std::sync::Arc;

use half::bf16;

use super::Matrix;
use crate::format::block::Format;

/// Columns in a word of signs.
pub(crate) const WORD: usize = 32;
/// The words that follow a record's signs: the scales, the biases and the errors of gate and up.
const FIGURE_WORDS: usize = 3;
/// Records pass for rows of this format. The loader copies them as they are, without its padding.
pub(crate) const CONTAINER: Format = Format::F16;
/// The longest run of columns that is rotated together: a workgroup.
const LONGEST_ROTATION: usize = 256;

/// The shares of all neurons that were hot, and of the cold ones that were picked, when the KL was measured.
pub(crate) const HOT_SHARES: [f64; 3] = [0.0, 0.35, 0.7];
pub(crate) const PICKED_SHARES: [f64; 4] = [0.2, 0.4, 0.6, 0.8];

#[derive(Clone, Debug)]
pub(crate) struct Sketch {
    /// A record of [`record_words`] for each neuron.
    pub records: Matrix,
    /// What is taken off each column of the input, and then what each is multiplied by.
    pub input: Arc<[f32]>,
}

#[derive(Clone, Debug)]
pub(crate) struct Sketches {
    pub layers: Vec<Sketch>,
    /// In nats, if that layer alone skips. Only their ratios matter.
    pub layer_kl: Vec<f32>,
    /// In nats, for each of [`HOT_SHARES`] and [`PICKED_SHARES`].
    pub kl: [[f32; PICKED_SHARES.len()]; HOT_SHARES.len()],
}

/// The words of a record that hold signs: the gate's and the up's in turn, padded to a multiple of four.
pub(crate) fn sign_words(width: usize) -> usize {
    (2 * width / WORD).next_multiple_of(4)
}

/// As it is loaded: whole chunks of 16 bytes.
pub(crate) fn record_words(width: usize) -> usize {
    (sign_words(width) + FIGURE_WORDS).next_multiple_of(4)
}

/// In a file, records start on cache lines.
pub(crate) fn stored_words(width: usize) -> usize {
    record_words(width).next_multiple_of(16)
}

/// Two figures in a word, the gate's low. As bf16 they keep any size.
pub(crate) fn pack_figures(pair: [f32; 2]) -> u32 {
    let [gate, up] = pair.map(|value| u32::from(bf16::from_f32(value).to_bits()));
    gate | up << 16
}

pub(crate) fn unpack_figures(word: u32) -> [f32; 2] {
    [word << 16, word & 0xffff_0000].map(f32::from_bits)
}

/// The columns that are rotated together.
pub(crate) fn rotation_columns(width: usize) -> usize {
    (1 << width.trailing_zeros()).min(LONGEST_ROTATION)
}

/// A Hadamard transform of each run of columns, which spreads an outlier over them all. It is not normalised.
#[inline(always)]
pub(crate) fn rotate(values: &mut [f32]) {
    // The short steps are vectorised only if their lengths are constants.
    for word in values.as_chunks_mut::<WORD>().0 {
        butterflies(word, 1);
        butterflies(word, 2);
        butterflies(word, 4);
        butterflies(word, 8);
        butterflies(word, 16);
    }
    for level in WORD.ilog2()..rotation_columns(values.len()).ilog2() {
        butterflies(values, 1 << level);
    }
}

#[inline(always)]
fn butterflies(values: &mut [f32], distance: usize) {
    for pair in values.chunks_exact_mut(2 * distance) {
        let (low, high) = pair.split_at_mut(distance);
        for (low, high) in low.iter_mut().zip(high) {
            (*low, *high) = (*low + *high, *low - *high);
        }
    }
}

impl Sketches {
    /// The KL to expect, between the points that were measured. It falls to zero as either share reaches 1.
    pub(crate) fn expected_kl(&self, hot_share: f64, picked_share: f64) -> f64 {
        let at_each_hot_share = self.kl.map(|row| interpolate(&PICKED_SHARES, &row.map(f64::from), picked_share));
        interpolate(&HOT_SHARES, &at_each_hot_share, hot_share)
    }
}

/// KL is close to exponential in both shares, so its logarithm is interpolated.
fn interpolate(shares: &[f64], kl: &[f64], share: f64) -> f64 {
    let last = shares.len() - 1;
    if share >= shares[last] {
        return kl[last] * (1.0 - share).max(0.0) / (1.0 - shares[last]);
    }
    let left = shares.partition_point(|&it| it <= share).saturating_sub(1);
    let [from, to] = [kl[left], kl[left + 1]].map(|kl| kl.max(f64::from(f32::MIN_POSITIVE)));
    from * (to / from).powf((share - shares[left]) / (shares[left + 1] - shares[left]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rotation_spreads_a_value_over_its_run_and_undoes_itself() {
        let mut values = vec![0.0; 192];
        values[70] = 3.0;
        rotate(&mut values);
        assert!(values.iter().enumerate().all(|(at, value)| value.abs() == if at / 64 == 1 { 3.0 } else { 0.0 }));
        rotate(&mut values);
        assert!(values.iter().enumerate().all(|(at, value)| *value == if at == 70 { 3.0 * 64.0 } else { 0.0 }));
    }

    #[test]
    fn the_expected_kl_passes_through_what_was_measured_and_ends_at_zero() {
        let kl = [[0.8, 0.2, 0.1, 0.04], [0.4, 0.1, 0.05, 0.02], [0.2, 0.05, 0.025, 0.01]];
        let sketches = Sketches { layers: Vec::new(), layer_kl: Vec::new(), kl };
        let cases = [(0.35, 0.6, 0.05), (0.0, 0.3, 0.4), (0.0, 0.1, 1.6), (0.85, 0.9, 0.0025), (0.2, 1.0, 0.0)];
        for (hot, picked, expected) in cases {
            assert!((sketches.expected_kl(hot, picked) - expected).abs() < 1e-6, "{hot}, {picked}");
        }
    }
}
