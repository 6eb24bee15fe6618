//! The scales and minimums of Q4_K and Q5_K. Decoding them takes longer than a vector's products do, so it is done for several
//! vectors at once: each word of a lane holds the scale, or the minimum, of that lane's group in one of the vectors.

use super::groups::{Table, constant, format_of};
use super::vector::{Vector, read};
use crate::format::block::Format;

const BLOCK_GROUPS: usize = 8;
/// For each word: the shuffle that fills every lane with it.
const SPREAD_WORD: [Table; 4] =
    [[[0x0302_0100; 4]; 4], [[0x0706_0504; 4]; 4], [[0x0b0a_0908; 4]; 4], [[0x0f0e_0d0c; 4]; 4]];

pub(super) const fn has_block_scales(format: Format) -> bool {
    matches!(format, Format::Q4_K | Format::Q5_K)
}

/// The vectors that share one [`BlockScales`]: a block's, or as many as a lane has words.
pub(super) const fn sharing_vectors<V: Vector>() -> usize {
    if V::GROUPS == 4 { 2 } else { 4 }
}

/// In each word, `base` plus `step` times the number of that word's group among those of the sharing vectors.
const fn by_group<V: Vector>(base: i32, step: i32) -> Table {
    let mut table = [[0; 4]; 4];
    let mut index = 0;
    while index < 16 {
        let (lane, word) = (index / 4, index % 4);
        table[lane][word] = base + step * ((word * V::GROUPS + lane) % BLOCK_GROUPS) as i32;
        index += 1;
    }
    table
}

#[derive(Clone, Copy)]
pub(super) struct BlockScales<V: Vector> {
    scales: V::Floats,
    mins: V::Floats,
}

impl<V: Vector> BlockScales<V> {
    /// # Safety
    /// The instruction set is present.
    #[inline(always)]
    pub(super) unsafe fn zero() -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self { scales: V::splat(0.0), mins: V::splat(0.0) } }
    }

    /// Those for the vector that starts at group `first` of the `groups` in a `row`, and for the vectors that share them. They are
    /// zero unless the format [`has_block_scales`].
    ///
    /// # Safety
    /// The instruction set is present, and the group is in the row.
    #[inline(always)]
    pub(super) unsafe fn new<const FORMAT: usize>(row: *const u8, groups: usize, first: usize) -> Self {
        let header = row.wrapping_add(groups.wrapping_add(first / BLOCK_GROUPS).wrapping_mul(16));
        // The groups of the block before those of the sharing vectors.
        let skipped = if V::GROUPS == 1 { first % BLOCK_GROUPS / 4 * 4 } else { 0 };
        // SAFETY: the block's header of 16 bytes follows the row's nibbles and the earlier headers.
        unsafe {
            if const { !has_block_scales(format_of(FORMAT)) } {
                return Self::zero();
            }
            // A word's upper three indices are -1, which gives zeros.
            let indices =
                V::sub_ints(constant::<V>(&const { by_group::<V>(-0x100 + 4, 1) }), V::splat_int(-(skipped as i32)));
            let bytes = V::shuffle(V::load_repeated(header), indices);
            let nibbles = V::splat_int((read::<u32>(header.wrapping_add(12)) >> (4 * skipped)) as i32);
            let tops = V::and(V::shift_right(nibbles, constant::<V>(&const { by_group::<V>(0, 4) })), V::splat_int(15));
            let mins = V::xor(V::shift_left(tops, V::splat_int(2)), V::shift_right(bytes, V::splat_int(6)));
            Self {
                scales: V::mul(V::splat_f16(header), V::to_floats(V::and(bytes, V::splat_int(63)))),
                mins: V::mul(V::splat_f16(header.wrapping_add(2)), V::to_floats(mins)),
            }
        }
    }

    /// The scales and the minimums of the vector that starts at group `first`, each in every word of its lane.
    ///
    /// # Safety
    /// The instruction set is present.
    #[inline(always)]
    pub(super) unsafe fn of_vector(&self, first: usize) -> [V::Floats; 2] {
        // SAFETY: the caller's promise.
        unsafe {
            let spread = constant::<V>(&SPREAD_WORD[first / V::GROUPS % sharing_vectors::<V>()]);
            [
                V::from_bits(V::shuffle(V::to_bits(self.scales), spread)),
                V::from_bits(V::shuffle(V::to_bits(self.mins), spread)),
            ]
        }
    }
}
