//! From packed rows to vectors: the one SIMD decoder of each format. Those with a codebook are in `codebooks`.

use super::block_scales::BlockScales;
use super::codebooks;
use super::groups::{FROM_TOP_BYTE, Groups, Table, constant, format_of, offset, repeated};
use super::vector::{Vector, inlined, read};
use crate::cpu::memory::CACHE_LINE;
use crate::format::block::{FP4_LEVELS, Format, IQ4_LEVELS};

/// Evaluates `$body` with `$index` as the constant for `$format`.
macro_rules! with_format {
    ($format:expr, $index:ident => $body:expr) => {
        $crate::cpu::kernels::decode::with_format!(
            $format, $index, $body, F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4
            IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M Q2_0
        )
    };
    ($format:expr, $index:ident, $body:expr, $($name:ident)*) => {{
        use $crate::format::block::Format;
        match $format {
            $(Format::$name => {
                const $index: usize = Format::$name as usize;
                const { assert!(matches!(Format::ALL[$index], Format::$name)) };
                $body
            })*
        }
    }};
}
pub(super) use with_format;

/// A shuffle's source that turns nibbles into their levels, plus an offset.
const fn level_table(levels: [i8; 16], offset: u8) -> Table {
    let mut lane = [0; 4];
    let mut index = 0;
    while index < 16 {
        lane[index / 4] |= (levels[index].cast_unsigned().wrapping_add(offset) as i32) << (8 * (index % 4));
        index += 1;
    }
    [lane; 4]
}

/// For `bits` bits of scale for each half, end to end: the shuffle that brings a half's bytes to the top of its two
/// words, and the shifts that then bring its last bit to the very top.
const fn half_fields(bits: usize) -> [Table; 2] {
    let mut tables = [[[0; 4]; 4]; 2];
    let mut index = 0;
    while index < 16 {
        let start = bits * (index / 2);
        let (first, last) = ((start / 8) as u8, ((start + bits - 1) / 8) as u8);
        tables[0][index / 4][index % 4] =
            i32::from_le_bytes([0xff, 0xff, if first < last { first } else { 0xff }, last]);
        tables[1][index / 4][index % 4] = (7 - (start + bits - 1) % 8) as i32;
        index += 1;
    }
    tables
}

/// Decodes `count` groups from `first` on, of the `groups` in a quantised `row`. `block_scales` must be those of
/// the step that holds them.
///
/// # Safety
/// The instruction set is present, and the groups are in the row. `V::GROUPS` divides `first`. Where a block has
/// eight groups, `count` is `V::GROUPS`, so the groups lie in one block.
#[inline(always)]
pub(super) unsafe fn decode<V: Vector, const FORMAT: usize>(
    row: *const u8,
    groups: usize,
    first: usize,
    count: usize,
    block_scales: &BlockScales<V>,
) -> Groups<V> {
    if const { format_of(FORMAT).codebook().is_some() } {
        // SAFETY: the same conditions.
        return unsafe { codebooks::decode::<V, FORMAT>(row, groups, first) };
    }
    // Wrapping, because a debug build would otherwise spend most of its time on overflow checks.
    let at = |plane: usize, size: usize, index: usize| {
        row.wrapping_add(plane.wrapping_mul(groups)).wrapping_add(size.wrapping_mul(index))
    };
    let (block, within) = (first / 8, first % 8);
    // SAFETY: every offset is that of the groups' entry in a plane of the packed row.
    unsafe {
        let mut quants = match const { format_of(FORMAT) } {
            Format::Q8_0 => V::load_halves(at(0, 32, first), count),
            // A last lone block of Q2_0 may be read with the 16 bytes after it, which the scales and padding fill.
            Format::Q2_K | Format::Q2_0 => {
                let (bytes, mask) = (crumb_bytes::<V>(at(0, 16, first / 2), first), V::splat_int(repeated(3)));
                [V::and(bytes, mask), V::and(V::shift_right(bytes, V::splat_int(2)), mask)]
            }
            Format::Q3_K => {
                // Four times too large, so that the third bit joins them as a fifth joins a nibble.
                let (bytes, mask) = (crumb_bytes::<V>(at(0, 16, first / 2), first), V::splat_int(repeated(0x0c)));
                [V::and(V::shift_left(bytes, V::splat_int(2)), mask), V::and(bytes, mask)]
            }
            _ => nibbles::<V>(at(0, 16, first), count),
        };
        quants = match const { format_of(FORMAT) } {
            Format::Q5_0 | Format::Q5_1 => with_fifth_bits::<V>(quants, at(16, 4, first), count),
            Format::Q3_K => with_fifth_bits::<V>(quants, at(8, 4, first), count),
            Format::Q5_K => with_fifth_bits::<V>(quants, at(18, 4, first), count),
            Format::Q6_K => {
                let tops = V::spread_pairs(at(16, 8, first));
                [with_top_crumbs::<V>(quants[0], tops[0]), with_top_crumbs::<V>(quants[1], tops[1])]
            }
            Format::IQ4_NL | Format::IQ4_XS => {
                levels::<V>(quants, &const { level_table(IQ4_LEVELS, offset::<V>(Format::IQ4_NL)) })
            }
            Format::MXFP4 => levels::<V>(quants, &const { level_table(FP4_LEVELS, offset::<V>(Format::MXFP4)) }),
            _ => quants,
        };
        let mut min = V::splat(0.0);
        let scale = match const { format_of(FORMAT) } {
            Format::Q8_0 => V::spread_f16(at(32, 2, first), count),
            Format::Q4_0 | Format::IQ4_NL => V::spread_f16(at(16, 2, first), count),
            Format::Q5_0 => V::spread_f16(at(20, 2, first), count),
            Format::Q4_1 | Format::Q5_1 => {
                let plane = const { format_of(FORMAT).block_bytes().saturating_sub(4) };
                let [scale, added] = V::spread_f16_pairs(at(plane, 4, first), count);
                min = V::mul(added, V::splat(-1.0));
                scale
            }
            Format::Q2_K => {
                let (bytes, header) = (half_bytes::<V>(at(8, 2, first)), at(10, 4, block));
                min =
                    V::mul(V::splat_f16(header.wrapping_add(2)), V::to_floats(V::shift_right(bytes, V::splat_int(28))));
                let scales = V::and(V::shift_right(bytes, V::splat_int(24)), V::splat_int(15));
                V::mul(V::splat_f16(header), V::to_floats(scales))
            }
            Format::Q3_K => {
                // This reads up to two bytes past the scales, where the plane of `d` has at least that many.
                let mut bytes = V::load_everywhere(at(12, 1, first.wrapping_add(first / 2)));
                if V::GROUPS == 1 {
                    bytes = V::shift_right(bytes, V::splat_int(4 * (first % 2) as i32));
                }
                let [shuffle, shifts] = &const { half_fields(6) };
                let fields = V::shift_left(V::shuffle(bytes, constant::<V>(shuffle)), constant::<V>(shifts));
                let unit = V::splat_f16(at(13, 2, block).wrapping_add(groups / 2));
                // Undoes reading six bits at the top of a word, and the quants' factor of four.
                V::mul(
                    V::mul(unit, V::splat(1.0 / (4 << 26) as f32)),
                    V::to_floats(V::and(fields, V::splat_int(-1 << 26))),
                )
            }
            Format::Q4_K | Format::Q5_K => {
                let [scale, subtracted] = block_scales.of_vector(first);
                min = subtracted;
                scale
            }
            Format::Q6_K => {
                let unit = V::mul(V::splat_f16(at(26, 2, block)), V::splat(FROM_TOP_BYTE));
                V::mul(unit, V::to_floats(half_bytes::<V>(at(24, 2, first))))
            }
            Format::IQ4_XS => {
                let header = at(16, 8, block);
                let low = lane_fields::<V, 4>(read::<u32>(header.wrapping_add(4)) >> (4 * within), 0);
                let top = lane_fields::<V, 2>(read::<u32>(header) >> (16 + 2 * within), 4);
                V::mul(V::splat_f16(header), V::to_floats(V::sub_ints(V::xor(low, top), V::splat_int(32))))
            }
            Format::MXFP4 => {
                // The least exponent gives 0 and not 2⁻¹²⁸, which no sum can tell apart.
                let exponents = V::shift_left(V::spread(at(16, 1, first), 1, count), V::splat_int(23));
                V::mul(V::from_bits(exponents), V::splat(0.5))
            }
            Format::Q2_0 => shared_f16::<V>(at(8, 2, first / 2), count),
            _ => unreachable!("floats have no groups, and codebooks have their own decoder"),
        };
        Groups { quants, signs: [V::splat_int(0); 2], scale, min }
    }
}

inlined! {
    fn nibbles<V>(from: *const u8, count: usize) -> [V::Ints; 2] {
        let (bytes, mask) = (V::load(from, count), V::splat_int(repeated(0x0f)));
        [V::and(bytes, mask), V::and(V::shift_right(bytes, V::splat_int(4)), mask)]
    }

    /// Each group's crumbs, in the low nibbles of its lane.
    fn crumb_bytes<V>(from: *const u8, first: usize) -> V::Ints {
        let shifts = match V::GROUPS {
            1 => V::splat_int(4 * (first % 2) as i32),
            _ => constant::<V>(&[[0; 4], [4; 4], [0; 4], [4; 4]]),
        };
        V::shift_right(V::load_shared(from), shifts)
    }

    /// An f16 for each two of `count` groups, in every word of their lanes. Any other lanes are zero.
    fn shared_f16<V>(from: *const u8, count: usize) -> V::Floats {
        if V::GROUPS <= 2 {
            return V::splat_f16(from);
        }
        let halves = if count > 2 { read::<u32>(from) } else { read::<u16>(from).into() };
        let fields = [halves as u16, halves as u16, (halves >> 16) as u16, (halves >> 16) as u16];
        V::spread_f16(fields.as_ptr().cast(), V::GROUPS)
    }

    fn with_fifth_bits<V>(nibbles: [V::Ints; 2], tops: *const u8, count: usize) -> [V::Ints; 2] {
        let (tops, mask) = (V::spread(tops, 4, count), V::splat_int(repeated(0x10)));
        [
            V::xor(nibbles[0], V::and(V::shift_left(tops, constant::<V>(&[[4, 3, 2, 1]; 4])), mask)),
            V::xor(nibbles[1], V::and(V::shift_right(tops, constant::<V>(&[[0, 1, 2, 3]; 4])), mask)),
        ]
    }

    fn with_top_crumbs<V>(nibbles: V::Ints, tops: V::Ints) -> V::Ints {
        let tops = V::shift_left(V::shift_right(tops, constant::<V>(&[[0, 2, 4, 6]; 4])), V::splat_int(4));
        V::xor(nibbles, V::and(tops, V::splat_int(repeated(0x30))))
    }

    fn levels<V>(nibbles: [V::Ints; 2], table: &Table) -> [V::Ints; 2] {
        [V::shuffle(constant::<V>(table), nibbles[0]), V::shuffle(constant::<V>(table), nibbles[1])]
    }

    /// Field `i` of `BITS` bits in lane `i`, moved up by `shift`.
    fn lane_fields<V, const BITS: i32>(fields: u32, shift: i32) -> V::Ints {
        let starts = constant::<V>(&const { [[0; 4], [BITS; 4], [2 * BITS; 4], [3 * BITS; 4]] });
        V::and(V::shift_right(V::splat_int((fields << shift) as i32), starts), V::splat_int(((1 << BITS) - 1) << shift))
    }

    /// A byte for each half of a group, at the top of two words.
    fn half_bytes<V>(from: *const u8) -> V::Ints {
        V::shuffle(V::load_everywhere(from), constant::<V>(&const { half_fields(8)[0] }))
    }
}

/// A vector of the weights of a float `row`, from `column` on.
///
/// # Safety
/// The instruction set is present, and the columns are in the packed row.
#[inline(always)]
pub(super) unsafe fn floats<V: Vector, const FORMAT: usize>(row: *const u8, column: usize) -> V::Floats {
    let from = row.wrapping_add(column.wrapping_mul(const { format_of(FORMAT).block_bytes() }));
    // SAFETY: the caller's promise.
    unsafe {
        match const { format_of(FORMAT) } {
            Format::F16 => V::load_f16(from),
            Format::BF16 => V::load_bf16(from),
            _ => V::load_f32(from),
        }
    }
}

/// The bytes of `columns` weights, which need not be whole blocks.
#[inline(always)]
pub(super) const fn bytes(format: usize, columns: usize) -> usize {
    (columns * format_of(format).block_bytes()).div_ceil(format_of(format).block_weights())
}

/// Cache lines to prefetch to keep ahead of reading `columns` weights.
#[inline(always)]
pub(super) const fn lines(format: usize, columns: usize) -> usize {
    bytes(format, columns).div_ceil(CACHE_LINE)
}
