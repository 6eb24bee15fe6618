//! The plain decoder of the formats that have a codebook.

use std::array::from_fn;

use half::f16;

use super::Codebook;
use crate::format::block::planes::bytes_at;
use crate::format::block::{Format, GROUP};

/// All 32 signs of a group, from a word of even signs.
fn from_even_signs(word: u32) -> u32 {
    word & 0x0fff_ffff ^ word << 4
}

impl Codebook {
    /// The levels of a group whose indices lie end to end.
    fn group_levels(&self, indices: u128) -> [i8; GROUP] {
        let index = |entry: usize| (indices >> (self.index_bits() * entry)) as usize % self.entries.len();
        from_fn(|j| self.level(index(j / self.width), j % self.width))
    }

    fn with_signs(&self, indices: u128, signs: u32) -> [i8; GROUP] {
        let levels = self.group_levels(indices);
        from_fn(|j| if signs >> (8 * (j % 4) + 4 * (j / 4 % 2) + j / 8) & 1 == 1 { -levels[j] } else { levels[j] })
    }

    /// Each run of eight moves up by one, or down if its bit of `shifts` is set.
    fn with_shifts(&self, indices: u128, shifts: u32) -> [i8; GROUP] {
        let levels = self.group_levels(indices);
        from_fn(|j| if shifts >> (j / 8) & 1 == 1 { levels[j] - 1 } else { levels[j] + 1 })
    }
}

/// The quants of one of the `groups` of a packed row, and the scale of each half.
pub(crate) fn decode(format: Format, row: &[u8], groups: usize, group: usize) -> ([i8; GROUP], [f32; 2]) {
    let word_at = |offset| u32::from_le_bytes(bytes_at(row, offset));
    let short_at = |offset| u32::from(u16::from_le_bytes(bytes_at(row, offset)));
    let (block, within) = (group / 8, group % 8);
    // `d` is the f16 at the `offset`, and `scales` are the halves' integers as they are stored.
    let scaled = |quants, offset, unit: f32, scales: [u32; 2]| {
        let block_scale = f16::from_le_bytes(bytes_at(row, offset)).to_f32() * unit;
        (quants, scales.map(|scale| block_scale * (2 * scale + 1) as f32))
    };
    let nibbles_at = |offset: usize| [row[offset] & 15, row[offset] >> 4].map(u32::from);
    let indices_below = |tops: u32| u128::from(word_at(4 * group)) | u128::from(tops) << 32;
    match format {
        Format::IQ3_S => {
            let (lows, tops) = (&row[8 * group..], row[12 * groups + group]);
            let index = |entry: usize| u128::from(u16::from_le_bytes([lows[entry], tops >> entry & 1]));
            let indices = (0..8).fold(0, |indices, entry| indices | index(entry) << (9 * entry));
            let quants = Codebook::IQ3_S.with_signs(indices, word_at(8 * groups + 4 * group));
            let scale = nibbles_at(13 * groups + group / 2)[group % 2];
            scaled(quants, 13 * groups + groups / 2 + 2 * block, 1.0, [scale; 2])
        }
        Format::IQ3_XXS => {
            let (indices, signs) = (u64::from_le_bytes(bytes_at(row, 8 * group)), word_at(8 * groups + 4 * group));
            let quants = Codebook::IQ3_XXS.with_signs(indices.into(), from_even_signs(signs));
            scaled(quants, 12 * groups + 2 * block, 0.25, [signs >> 28; 2])
        }
        Format::IQ2_S => {
            let indices = indices_below(row[8 * groups + group].into());
            let quants = Codebook::IQ2_S.with_signs(indices, word_at(4 * groups + 4 * group));
            scaled(quants, 10 * groups + 2 * block, 0.125, nibbles_at(9 * groups + group))
        }
        Format::IQ2_XS => {
            let signs = word_at(4 * groups + 4 * group);
            let quants = Codebook::IQ2_XS.with_signs(indices_below(signs >> 28), from_even_signs(signs));
            scaled(quants, 9 * groups + 2 * block, 0.125, nibbles_at(8 * groups + group))
        }
        Format::IQ2_XXS => {
            let signs = word_at(4 * groups + 4 * group);
            let quants = Codebook::IQ2_XXS.with_signs(indices_below(0), from_even_signs(signs));
            scaled(quants, 8 * groups + 2 * block, 0.125, [signs >> 28; 2])
        }
        Format::IQ1_S => {
            let tops = short_at(4 * groups + 2 * group);
            let quants = Codebook::IQ1.with_shifts(indices_below(tops), 0b1111 * (tops >> 15));
            scaled(quants, 6 * groups + 2 * block, 0.125, [tops >> 12 & 7; 2])
        }
        Format::IQ1_M => {
            let (tops, header) = (short_at(4 * groups + 2 * group), 6 * groups + 8 * block);
            let fields = (u64::from_le_bytes(bytes_at(row, header)) >> (6 * within)) as u32;
            let quants = Codebook::IQ1.with_shifts(indices_below(tops), tops >> 12);
            scaled(quants, header + 6, 0.125, [fields & 7, fields >> 3 & 7])
        }
        _ => unreachable!("{format} has no codebook"),
    }
}
