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
//! | Q4_1 | `G` × 16 nibble bytes; `G` × f16 `d` and `m` | `d q + m` |
//! | Q5_0 | `G` × 16 nibble bytes; `G` u32 top bits; `G` f16 `d` | `d (q - 16)` |
//! | Q5_1 | `G` × 16 nibble bytes; `G` u32 top bits; `G` × f16 `d` and `m` | `d q + m` |
//! | Q2_K | `G / 2` × 16 crumb bytes; `2 G` bytes of `scale` below `min`; `G / 8` × f16 `d` and `dmin` | `d scale q - dmin min` |
//! | Q3_K | `G / 2` × 16 crumb bytes; `G` u32 top bits; `2 G` signed 6-bit `scale`; `G / 8` f16 `d` | `d scale (q - 4)` |
//! | Q4_K | `G` × 16 nibble bytes; `G / 8` headers of 16 bytes | `d scale q - dmin min` |
//! | Q5_K | As Q4_K; `G` u32 top bits | `d scale q - dmin min` |
//! | Q6_K | `G` × 16 nibble bytes; `2 G` u32 top crumbs; `2 G` i8 `scale`; `G / 8` f16 `d` | `d scale (q - 32)` |
//! | IQ4_NL | `G` × 16 nibble bytes; `G` f16 `d` | `d IQ4_LEVELS[q]` |
//! | IQ4_XS | `G` × 16 nibble bytes; `G / 8` headers of 8 bytes | `d (scale - 32) IQ4_LEVELS[q]` |
//! | MXFP4 | `G` × 16 nibble bytes; `G` u8 `e` | `2^(e - 128) FP4_LEVELS[q]` |
//! | Q2_0 | `G / 2` × 16 crumb bytes; `G / 2` f16 `d` | `d (q - 1)` |
//! | IQ3_S | `G` × 8 low bytes of indices; `G` u32 signs; `G` bytes of ninth bits; `G` nibbles `scale`; `G / 8` f16 `d` | `± d (2 scale + 1) level` |
//! | IQ3_XXS | `G` × 8 indices; `G` u32 even signs below `scale`; `G / 8` f16 `d` | `± d (2 scale + 1) level / 4` |
//! | IQ2_S | `G` u32 indices; `G` u32 signs; `G` u8 rests; `2 G` nibbles `scale`; `G / 8` f16 `d` | `± d (2 scale + 1) level / 8` |
//! | IQ2_XS | `G` u32 indices; `G` u32 even signs below rests; `2 G` nibbles `scale`; `G / 8` f16 `d` | The same |
//! | IQ2_XXS | `G` u32 indices; `G` u32 even signs below `scale`; `G / 8` f16 `d` | The same |
//! | IQ1_S | `G` u32 indices; `G` u16 rests below a 3-bit `scale` and a shift; `G / 8` f16 `d` | `d (2 scale + 1) (level ± 1) / 8` |
//! | IQ1_M | `G` u32 indices; `G` u16 rests below four shifts; `G / 8` × 16 3-bit `scale` and f16 `d` | The same |
//!
//! So before its padding, a packed row is exactly as long as the file's.
//!
//! - Nibble byte `j` holds the low four bits of weight `j` below those of weight `j + 16`.
//! - A *crumb* is two bits. From the lowest, crumb byte `j` holds the low crumbs of weights `j` and
//!   `j + 16` of an even group, then those of the next group.
//! - The top bit of weight `4 k + b` is bit `8 b + k`, so one shift and one mask serve four weights.
//! - In Q2_K, Q3_K, Q6_K, IQ2_S, IQ2_XS and IQ1_M, each half of a group has its own `scale`. Those that are
//!   not bytes lie end to end, from the lowest bit.
//! - Q6_K: each half has a u32, where the top crumb of its weight `4 k + b` starts at bit `8 b + 2 k`.
//! - A Q4_K header is f16 `d`, f16 `dmin`, a byte for each of its eight groups (`scale` in the low
//!   six bits, the low two bits of `min` above), and a u32 whose nibble `j` is `min >> 2` of group `j`.
//! - An IQ4_XS header is the file's: f16 `d`, a u16 of each `scale`'s top crumb, a u32 of their low nibbles.
//! - An index picks the `level`s of four or eight weights from a [`Codebook`]. In IQ1 and IQ2 a group's four
//!   indices lie end to end, and their *rest* is what its u32 has no room for.
//! - A *run* is eight weights. The sign of weight `4 k + b` of run `r` is bit `8 b + 4 k + r`, and is set for minus.
//!   So is a *shift*, which gives the `± 1` of a group, or in IQ1_M of a run.
//! - *Even signs* have an even number of minuses in each run, so 28 bits hold them. Each nibble is stored as its XOR
//!   with all below it. So the signs are those bits XOR the same moved up by four, with no parity to count.

mod codebook;
mod pack;
mod planes;
mod quantise;
mod random;
#[cfg(test)]
mod tests;
mod unpack;

use std::fmt;

pub(crate) use codebook::Codebook;
pub(crate) use pack::pack;
pub(crate) use quantise::{largest_magnitude, quantise};
pub(crate) use random::{random_row, subnormal_row};
pub(crate) use unpack::{QuantisedGroup, dequantise, unpack};

/// Weights that share one decoding step, and activations that share one 8-bit scale.
pub(crate) const GROUP: usize = 32;

/// What the nibbles of IQ4_NL and IQ4_XS stand for.
pub(crate) const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// What the nibbles of MXFP4 stand for: floats with a sign, two bits of exponent and one of mantissa, doubled.
pub(crate) const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// How a tensor's weights are stored.
#[allow(non_camel_case_types, clippy::upper_case_acronyms)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    IQ3_S,
    IQ3_XXS,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ1_S,
    IQ1_M,
    Q2_0,
}

impl Format {
    pub(crate) const ALL: [Self; 24] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q2_K,
        Self::Q3_K,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
        Self::IQ3_S,
        Self::IQ3_XXS,
        Self::IQ2_S,
        Self::IQ2_XS,
        Self::IQ2_XXS,
        Self::IQ1_S,
        Self::IQ1_M,
        Self::Q2_0,
    ];

    /// The id in GGUF, the weights in a block, and a block's bytes in a file.
    const fn properties(self) -> (u32, usize, usize) {
        match self {
            Self::F32 => (0, 1, 4),
            Self::F16 => (1, 1, 2),
            Self::BF16 => (30, 1, 2),
            Self::Q8_0 => (8, 32, 34),
            Self::Q4_0 => (2, 32, 18),
            Self::Q4_1 => (3, 32, 20),
            Self::Q5_0 => (6, 32, 22),
            Self::Q5_1 => (7, 32, 24),
            Self::Q2_K => (10, 256, 84),
            Self::Q3_K => (11, 256, 110),
            Self::Q4_K => (12, 256, 144),
            Self::Q5_K => (13, 256, 176),
            Self::Q6_K => (14, 256, 210),
            Self::IQ4_NL => (20, 32, 18),
            Self::IQ4_XS => (23, 256, 136),
            Self::MXFP4 => (39, 32, 17),
            Self::IQ3_S => (21, 256, 110),
            Self::IQ3_XXS => (18, 256, 98),
            Self::IQ2_S => (22, 256, 82),
            Self::IQ2_XS => (17, 256, 74),
            Self::IQ2_XXS => (16, 256, 66),
            Self::IQ1_S => (19, 256, 50),
            Self::IQ1_M => (29, 256, 56),
            Self::Q2_0 => (42, 64, 18),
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
