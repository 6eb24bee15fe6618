//! What the SIMD decoders give, and the constants that they are built from.

use super::vector::{Vector, read};
use crate::format::block::Format;

/// What is added to the quants of IQ1, so that none is negative.
pub(super) const IQ1_OFFSET: u8 = 16;

/// A format as a constant parameter, which only integers can be.
pub(super) const fn format_of(index: usize) -> Format {
    Format::ALL[index]
}

/// Decoded weights, a group in each lane. Weight `j` of half `h` is `scale (quants[h][j] - offset) - min`.
pub(super) struct Groups<V: Vector> {
    /// The quants of each half, a byte each. They are unsigned, unless the format [`is_signed`].
    pub quants: [V::Ints; 2],
    /// If the format [`has_signs_apart`], the top bit of each byte says whether its quant is to be negated.
    pub signs: [V::Ints; 2],
    /// The group's scale, in every word of the lane, or if the format [`is_split`], in two words for each half.
    pub scale: V::Floats,
    /// The group's minimum, laid out as `scale` is. It is zero unless the format [`has_min`].
    pub min: V::Floats,
}

/// Whether each half of a group has a scale of its own.
pub(super) const fn is_split(format: Format) -> bool {
    matches!(format, Format::Q2_K | Format::Q3_K | Format::Q6_K | Format::IQ2_S | Format::IQ2_XS | Format::IQ1_M)
}

/// What is subtracted from each quant: zero, or a power of two.
pub(super) const fn offset<V: Vector>(format: Format) -> u8 {
    match format {
        Format::Q2_0 => 1,
        Format::Q4_0 => 8,
        Format::Q5_0 | Format::Q3_K | Format::MXFP4 => 16,
        Format::IQ1_S | Format::IQ1_M => IQ1_OFFSET,
        Format::Q6_K => 32,
        Format::IQ4_NL | Format::IQ4_XS if V::UNSIGNED_DOT => 128,
        _ => 0,
    }
}

pub(super) const fn is_signed<V: Vector>(format: Format) -> bool {
    matches!(format, Format::Q8_0 | Format::IQ4_NL | Format::IQ4_XS) && offset::<V>(format) == 0
        || has_signs(format) && !V::MOVES_SIGNS
}

/// Whether the format stores magnitudes and signs.
pub(super) const fn has_signs(format: Format) -> bool {
    matches!(format, Format::IQ3_S | Format::IQ3_XXS | Format::IQ2_S | Format::IQ2_XS | Format::IQ2_XXS)
}

/// Whether the decoded quants are still magnitudes.
pub(super) const fn has_signs_apart<V: Vector>(format: Format) -> bool {
    has_signs(format) && V::MOVES_SIGNS
}

pub(super) const fn has_min(format: Format) -> bool {
    matches!(format, Format::Q4_1 | Format::Q5_1 | Format::Q2_K | Format::Q4_K | Format::Q5_K)
}

/// The factor that undoes reading a byte at the top of a word.
pub(super) const FROM_TOP_BYTE: f32 = 1.0 / 16_777_216.0;

/// A word with `byte` in each place.
pub(super) const fn repeated(byte: u8) -> i32 {
    i32::from_ne_bytes([byte; 4])
}

/// A constant vector, of which narrower vectors take the first lanes.
pub(super) type Table = [[i32; 4]; 4];

/// Byte shuffles, of which number `w` copies word `w` of each lane to all four words of that lane.
pub(super) const SPREAD_WORD: [Table; 4] =
    [[[0x0302_0100; 4]; 4], [[0x0706_0504; 4]; 4], [[0x0b0a_0908; 4]; 4], [[0x0f0e_0d0c; 4]; 4]];

/// # Safety
/// The instruction set is present.
#[inline(always)]
pub(super) unsafe fn constant<V: Vector>(table: &Table) -> V::Ints {
    // SAFETY: a table is as long as the widest vector.
    unsafe { read(table.as_ptr().cast()) }
}
