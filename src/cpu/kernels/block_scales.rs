//! Decodes the scales and minimums of Q4_K and Q5_K for several vectors at once, since that takes longer than a vector's products.
//!
//! A *step* is a run of vectors in one block, whose groups are numbered from 0. Word `w` of lane `l` holds the scale, or the
//! minimum, of the group that vector `w` of the step has in lane `l`. So one shuffle gives a vector its own scales.

use super::groups::{SPREAD_WORD, Table, constant, format_of};
use super::vector::{Vector, read};
use crate::format::block::Format;

const BLOCK_GROUPS: usize = 8;
/// Offsets in a block's header, in bytes: of a byte for each group, and of the top four bits of each group's minimum.
const GROUP_BYTES: usize = 4;
const MIN_TOPS: usize = 12;
/// The shuffle indices that widen byte 0 to a word. The upper three are -1, which gives zeros.
const WIDEN_FIRST_BYTE: i32 = -0x100;

pub(super) const fn has_block_scales(format: Format) -> bool {
    matches!(format, Format::Q4_K | Format::Q5_K)
}

/// The number of vectors in a step: a whole block's, unless that is more than the four words of a lane.
pub(super) const fn sharing_vectors<V: Vector>() -> usize {
    if V::GROUPS == 4 { 2 } else { 4 }
}

/// A table that gives each word the position of its group's field, where group 0's is at `start` and the fields are `stride` apart.
const fn field_positions<V: Vector>(start: i32, stride: i32) -> Table {
    let mut table = [[0; 4]; 4];
    let mut index = 0;
    while index < 16 {
        let (lane, word) = (index / 4, index % 4);
        // Words past the step's last vector repeat the first ones, and go unused.
        let group = (word * V::GROUPS + lane) % BLOCK_GROUPS;
        table[lane][word] = start + stride * group as i32;
        index += 1;
    }
    table
}

/// The scales and minimums of one step of a row.
#[derive(Clone, Copy)]
pub(super) struct BlockScales<V: Vector> {
    scales: V::Floats,
    mins: V::Floats,
}

impl<V: Vector> BlockScales<V> {
    /// A placeholder, for a format that has no such scales.
    ///
    /// # Safety
    /// The instruction set is present.
    #[inline(always)]
    pub(super) unsafe fn zero() -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self { scales: V::splat(0.0), mins: V::splat(0.0) } }
    }

    /// Decodes the step that holds group `first` of the `groups` in a `row`. The result is zero unless the format
    /// [`has_block_scales`].
    ///
    /// # Safety
    /// The instruction set is present, and the group is in the row.
    #[inline(always)]
    pub(super) unsafe fn new<const FORMAT: usize>(row: *const u8, groups: usize, first: usize) -> Self {
        let header = row.wrapping_add(groups.wrapping_add(first / BLOCK_GROUPS).wrapping_mul(16));
        // The block's groups before this step. Only vectors of one lane take two steps to a block.
        let skipped = if V::GROUPS == 1 { first % BLOCK_GROUPS / 4 * 4 } else { 0 };
        // SAFETY: the block's header of 16 bytes follows the row's nibbles and the earlier headers.
        unsafe {
            if const { !has_block_scales(format_of(FORMAT)) } {
                return Self::zero();
            }
            let byte_indices = constant::<V>(&const { field_positions::<V>(WIDEN_FIRST_BYTE + GROUP_BYTES as i32, 1) });
            let byte_indices = V::sub_ints(byte_indices, V::splat_int(-(skipped as i32)));
            let bytes = V::shuffle(V::load_repeated(header), byte_indices);
            let all_tops = V::splat_int((read::<u32>(header.wrapping_add(MIN_TOPS)) >> (4 * skipped)) as i32);
            let top_shifts = constant::<V>(&const { field_positions::<V>(0, 4) });
            let tops = V::and(V::shift_right(all_tops, top_shifts), V::splat_int(15));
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
