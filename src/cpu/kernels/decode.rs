//! From packed rows to vectors: the one SIMD decoder of each format.

use super::vector::Vector;
use crate::cpu::memory::CACHE_LINE;
use crate::format::block::Format;

/// A format as a constant parameter, which only integers can be.
pub(super) const fn format_of(index: usize) -> Format {
    Format::ALL[index]
}

/// Evaluates `$body` with `$index` as the constant for `$format`.
macro_rules! with_format {
    ($format:expr, $index:ident => $body:expr) => {
        with_format!($format, $index, $body, F32 F16 BF16 Q8_0 Q4_0 Q5_0 Q4_K Q6_K)
    };
    ($format:expr, $index:ident, $body:expr, $($name:ident)*) => {
        match $format {
            $(Format::$name => {
                const $index: usize = Format::$name as usize;
                const { assert!(matches!(format_of($index), Format::$name)) };
                $body
            })*
        }
    };
}
pub(super) use with_format;

/// A group in each lane. Weight `j` of half `h` is `scales[h] (quants[h][j] - offset) - min`.
pub(super) struct Groups<V: Vector> {
    /// Unsigned, except for Q8_0.
    pub quants: [V::Ints; 2],
    /// The two differ only for Q6_K.
    pub scales: [V::Floats; 2],
    /// Zero except for Q4_K.
    pub min: V::Floats,
}

/// What is taken from each quant: zero, or a power of two.
pub(super) const fn offset(format: Format) -> i32 {
    match format {
        Format::Q4_0 => 8,
        Format::Q5_0 => 16,
        Format::Q6_K => 32,
        _ => 0,
    }
}

/// A constant vector, of which narrower vectors take the first lanes.
pub(super) type Table = [[i32; 4]; 4];

/// # Safety
/// The instruction set is present.
#[inline(always)]
pub(super) unsafe fn constant<V: Vector>(table: &Table) -> V::Ints {
    // SAFETY: a table is as long as the widest vector.
    unsafe { V::load(table.as_ptr().cast(), V::GROUPS) }
}

/// Decodes `count` groups from `first` on, of the `groups` in a quantised `row`.
///
/// # Safety
/// The instruction set is present, and the groups are in the row. For Q4_K and Q6_K, `count` is
/// `V::GROUPS` and divides `first`, so the groups lie in one block.
#[inline(always)]
pub(super) unsafe fn decode<V: Vector, const FORMAT: usize>(
    row: *const u8,
    groups: usize,
    first: usize,
    count: usize,
) -> Groups<V> {
    // Wrapping, because a debug build would otherwise spend most of its time on overflow checks.
    let at = |plane: usize, size: usize, index: usize| {
        row.wrapping_add(plane.wrapping_mul(groups)).wrapping_add(size.wrapping_mul(index))
    };
    // SAFETY: every offset is that of the groups' entry in a plane of the packed row.
    unsafe {
        let min = V::splat(0.0);
        if const { matches!(format_of(FORMAT), Format::Q8_0) } {
            let scales = [V::spread_f16(at(32, 2, first), count); 2];
            return Groups { quants: V::load_halves(at(0, 32, first), count), scales, min };
        }
        let (bytes, nibble) = (V::load(at(0, 16, first), count), V::splat_int(0x0f0f_0f0f));
        let [low, high] = [V::and(bytes, nibble), V::and(V::shift_right(bytes, V::splat_int(4)), nibble)];
        match const { format_of(FORMAT) } {
            Format::Q4_0 => Groups { quants: [low, high], scales: [V::spread_f16(at(16, 2, first), count); 2], min },
            Format::Q5_0 => {
                let (fifths, mask) = (V::spread(at(16, 4, first), 4, count), V::splat_int(0x1010_1010));
                let low = V::xor(low, V::and(V::shift_left(fifths, constant::<V>(&[[4, 3, 2, 1]; 4])), mask));
                let high = V::xor(high, V::and(V::shift_right(fifths, constant::<V>(&[[0, 1, 2, 3]; 4])), mask));
                Groups { quants: [low, high], scales: [V::spread_f16(at(20, 2, first), count); 2], min }
            }
            Format::Q4_K => {
                let (header, within) = (at(16, 16, first / 8), first % 8);
                let fields = V::spread(header.wrapping_add(4 + within), 1, count);
                let scale = V::mul(V::splat_f16(header), V::to_floats(V::and(fields, V::splat_int(63))));
                let tops = header.wrapping_add(12).cast::<u32>().read_unaligned() >> (4 * within);
                let tops =
                    V::shift_right(V::splat_int((tops << 2) as i32), constant::<V>(&[[0; 4], [4; 4], [8; 4], [12; 4]]));
                let min = V::xor(V::and(tops, V::splat_int(0x3c)), V::shift_right(fields, V::splat_int(6)));
                let min = V::mul(V::splat_f16(header.wrapping_add(2)), V::to_floats(min));
                Groups { quants: [low, high], scales: [scale; 2], min }
            }
            Format::Q6_K => {
                let tops = V::spread_pairs(at(16, 8, first));
                let quants = [with_top_bits::<V>(low, tops[0]), with_top_bits::<V>(high, tops[1])];
                // Each signed byte is read at the top of its word, which makes it 2²⁴ times too large.
                let (pair, top) = (V::spread(at(24, 2, first), 2, count), V::splat_int(-1 << 24));
                let unit = V::mul(V::splat_f16(at(26, 2, first / 8)), V::splat(1.0 / 16_777_216.0));
                let low_scale = V::mul(unit, V::to_floats(V::shift_left(pair, V::splat_int(24))));
                let high_scale = V::mul(unit, V::to_floats(V::and(V::shift_left(pair, V::splat_int(16)), top)));
                Groups { quants, scales: [low_scale, high_scale], min }
            }
            _ => unreachable!("floats have no groups"),
        }
    }
}

#[inline(always)]
unsafe fn with_top_bits<V: Vector>(nibbles: V::Ints, tops: V::Ints) -> V::Ints {
    // SAFETY: the caller has the instruction set.
    unsafe {
        let tops = V::shift_left(V::shift_right(tops, constant::<V>(&[[0, 2, 4, 6]; 4])), V::splat_int(4));
        V::xor(nibbles, V::and(tops, V::splat_int(0x3030_3030)))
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

/// The size of `columns` weights, which need not be whole blocks.
#[inline(always)]
pub(super) const fn bytes(format: usize, columns: usize) -> usize {
    (columns * format_of(format).block_bytes()).div_ceil(format_of(format).block_weights())
}

/// Cache lines to prefetch to keep ahead of reading `columns` weights.
#[inline(always)]
pub(super) const fn lines(format: usize, columns: usize) -> usize {
    bytes(format, columns).div_ceil(CACHE_LINE)
}
