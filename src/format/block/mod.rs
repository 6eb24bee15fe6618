//! Block formats, as files store them and as the kernels read them.
//!
//! Files interleave scales with quants, so nothing in them is aligned. The loader *packs* each row
//! into planes without changing a weight, and every kernel, on the CPU or the GPU, reads only
//! packed rows. A row of `G` groups of 32 weights holds these planes, then zeros up to a multiple
//! of 16 bytes:
//!
//! | Format | Planes | Weight |
//! |---|---|---|
//! | F32, F16, BF16 | `32 G` values, the last group padded with zeros | |
//! | Q8_0 | `G` × 32 i8; `G` f16 `d` | `d q` |
//! | Q4_0 | `G` × 16 nibble bytes; `G` f16 `d` | `d (q - 8)` |
//! | Q5_0 | `G` × 16 nibble bytes; `G` u32 fifth bits; `G` f16 `d` | `d (q - 16)` |
//! | Q4_K | `G` × 16 nibble bytes; `G / 8` headers of 16 bytes | `d scale q - dmin min` |
//! | Q6_K | `G` × 16 nibble bytes; `2 G` u32 top bits; `2 G` i8 `scale`; `G / 8` f16 `d` | `d scale (q - 32)` |
//!
//! - Nibble byte `j` holds the low four bits of weight `j` below those of weight `j + 16`.
//! - Q5_0: the fifth bit of weight `4 k + b` is bit `8 b + k`, so one shift and one mask serve four
//!   weights.
//! - Q6_K: each half of a group has a u32 and a scale. The top two bits of its weight `4 k + b`
//!   start at bit `8 b + 2 k`.
//! - A Q4_K header is f16 `d`, f16 `dmin`, a byte for each of its eight groups (`scale` in the low
//!   six bits, the low two bits of `min` above), and a u32 whose nibble `j` is `min >> 2` of group `j`.

mod pack;
mod quantise;
#[cfg(test)]
mod random;
#[cfg(test)]
mod tests;
mod unpack;

use std::fmt;

pub(crate) use pack::pack;
pub(crate) use quantise::{largest_magnitude, quantise};
#[cfg(test)]
pub(crate) use random::random_row;
pub(crate) use unpack::{QuantisedGroup, dequantise, unpack};

/// Weights that share one decoding step, and activations that share one 8-bit scale.
pub(crate) const GROUP: usize = 32;

/// How a tensor's weights are stored.
#[allow(non_camel_case_types, clippy::upper_case_acronyms)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q5_0,
    Q4_K,
    Q6_K,
}

impl Format {
    pub(crate) const ALL: [Self; 8] =
        [Self::F32, Self::F16, Self::BF16, Self::Q8_0, Self::Q4_0, Self::Q5_0, Self::Q4_K, Self::Q6_K];

    /// The id in GGUF, the weights in a block, and a block's bytes in a file.
    const fn properties(self) -> (u32, usize, usize) {
        match self {
            Self::F32 => (0, 1, 4),
            Self::F16 => (1, 1, 2),
            Self::BF16 => (30, 1, 2),
            Self::Q8_0 => (8, 32, 34),
            Self::Q4_0 => (2, 32, 18),
            Self::Q5_0 => (6, 32, 22),
            Self::Q4_K => (12, 256, 144),
            Self::Q6_K => (14, 256, 210),
        }
    }

    pub(crate) const fn gguf_id(self) -> u32 {
        self.properties().0
    }

    pub(crate) const fn block_weights(self) -> usize {
        self.properties().1
    }

    pub(crate) const fn block_bytes(self) -> usize {
        self.properties().2
    }

    pub(crate) const fn is_quantised(self) -> bool {
        self.block_weights() > 1
    }

    /// A row can be cut at any multiple of this many columns.
    pub(crate) const fn cut_columns(self) -> usize {
        if self.is_quantised() { self.block_weights() } else { GROUP }
    }

    /// Bytes that `columns` weights take in a file. `columns` must be whole blocks.
    pub(crate) const fn file_bytes(self, columns: usize) -> usize {
        columns / self.block_weights() * self.block_bytes()
    }

    /// Bytes in a packed row of `columns` weights.
    pub(crate) const fn packed_bytes(self, columns: usize) -> usize {
        self.file_bytes(columns.next_multiple_of(GROUP)).next_multiple_of(16)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}
