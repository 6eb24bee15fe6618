//! The codebooks of the IQ1, IQ2 and IQ3 formats, where one index stands for a run of four or eight weights.
//!
//! The CPU's and the GPU's kernels each derive their own tables from these.

mod entries;
pub(super) mod pack;
pub(super) mod unpack;

use super::Format;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Codebook {
    /// The weights in an entry: 4 or 8.
    pub width: usize,
    /// The values that a weight may have. In IQ2 and IQ3 they are magnitudes, and the signs are stored apart.
    pub levels: &'static [i8],
    /// The digits of each entry.
    pub entries: &'static [u16],
}

impl Codebook {
    const IQ2_LEVELS: &[i8] = &[8, 25, 43];

    pub(crate) const IQ3_S: Self = Self { width: 4, levels: &[1, 3, 5, 7, 9, 11, 13, 15], entries: &entries::IQ3_S };
    pub(crate) const IQ3_XXS: Self =
        Self { width: 4, levels: &[4, 12, 20, 28, 36, 44, 52, 62], entries: &entries::IQ3_XXS };
    pub(crate) const IQ2_S: Self = Self { width: 8, levels: Self::IQ2_LEVELS, entries: &entries::IQ2_S };
    pub(crate) const IQ2_XS: Self = Self { width: 8, levels: Self::IQ2_LEVELS, entries: &entries::IQ2_XS };
    pub(crate) const IQ2_XXS: Self = Self { width: 8, levels: Self::IQ2_LEVELS, entries: &entries::IQ2_XXS };
    /// Its levels count eighths, since IQ1_S and IQ1_M move each weight up or down by one eighth.
    pub(crate) const IQ1: Self = Self { width: 8, levels: &[-8, 0, 8], entries: &entries::IQ1 };

    pub(crate) const fn index_bits(&self) -> usize {
        self.entries.len().ilog2() as usize
    }

    /// Which of the levels one `weight` of an entry has.
    pub(crate) const fn digit(&self, index: usize, weight: usize) -> usize {
        let bits = if self.width == 4 { 3 } else { 2 };
        self.entries[index] as usize >> (bits * weight) & ((1 << bits) - 1)
    }

    pub(crate) const fn level(&self, index: usize, weight: usize) -> i8 {
        self.levels[self.digit(index, weight)]
    }

    /// The table of a codebook whose entries have four weights. An index's low byte picks a word, with a byte for each weight.
    /// IQ3_S has a ninth bit, which picks the low nibbles or the high ones.
    pub(crate) const fn words(&self) -> [u32; 256] {
        let mut words = [0; 256];
        let mut at = 0;
        while at < 4 * self.entries.len() {
            let (index, weight) = (at / 4, at % 4);
            words[index % 256] |= (self.level(index, weight) as u32) << (8 * weight + 4 * (index / 256));
            at += 1;
        }
        words
    }
}

impl Format {
    pub(crate) const fn codebook(self) -> Option<Codebook> {
        match self {
            Self::IQ3_S => Some(Codebook::IQ3_S),
            Self::IQ3_XXS => Some(Codebook::IQ3_XXS),
            Self::IQ2_S => Some(Codebook::IQ2_S),
            Self::IQ2_XS => Some(Codebook::IQ2_XS),
            Self::IQ2_XXS => Some(Codebook::IQ2_XXS),
            Self::IQ1_S | Self::IQ1_M => Some(Codebook::IQ1),
            _ => None,
        }
    }
}
