//! Transposed GEMV: sums of scaled rows. A few columns' sums stay in registers while every row goes by.

use std::ops::Range;

use super::block_scales::BlockScales;
use super::decode::{bytes, decode, floats, lines};
use super::groups::{
    FROM_TOP_BYTE, SPREAD_WORD, Table, constant, format_of, has_min, has_signs_apart, is_split, offset, repeated,
};
use super::vector::{Vector, unrolled};
use super::{Factors, Write};
use crate::cpu::disjoint::Tile;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::prefetch::Upcoming;
use crate::cpu::rows::RowList;
use crate::format::block::GROUP;

/// Shuffles that move each quarter of a lane's bytes to the tops of its four words.
const QUARTERS: [Table; 4] = {
    let mut tables = [[[0; 4]; 4]; 4];
    let mut index = 0;
    while index < 64 {
        let (quarter, lane, word) = (index / 16, index / 4 % 4, index % 4);
        tables[quarter][lane][word] = i32::from_le_bytes([0xff, 0xff, 0xff, (4 * quarter + word) as u8]);
        index += 1;
    }
    tables
};

/// # Safety
/// The instruction set is present, and `FORMAT` is that of the rows.
#[inline(always)]
pub(super) unsafe fn sums<V: Vector, const FORMAT: usize>(
    rows: RowList<'_>,
    first: usize,
    factors: Factors<'_>,
    out: &mut Tile<'_>,
    write: Write,
    upcoming: &mut Upcoming,
) {
    assert!((first | out.columns()).is_multiple_of(GROUP), "sums cover whole groups");
    assert!(first + out.columns() <= rows.columns().next_multiple_of(GROUP), "the columns are in the rows");
    let mut job = Job { rows, first, factors, out, write, upcoming };
    // SAFETY: the columns have been checked.
    unsafe {
        if const { format_of(FORMAT).is_quantised() } {
            job.quantised::<V, FORMAT>();
        } else {
            job.floats::<V, FORMAT>();
        }
    }
}

struct Job<'a, 'b> {
    rows: RowList<'a>,
    /// The column of the rows that goes to column 0 of `out`.
    first: usize,
    factors: Factors<'a>,
    out: &'a mut Tile<'b>,
    write: Write,
    upcoming: &'a mut Upcoming,
}

impl<'a> Job<'a, '_> {
    #[inline(always)]
    fn factors(&self, token: usize) -> &'a [f32] {
        &self.factors.values[token * self.factors.pitch..][..self.rows.len()]
    }

    #[inline(always)]
    unsafe fn quantised<V: Vector, const FORMAT: usize>(&mut self) {
        let (rows, write, groups) = (self.rows, self.write, self.rows.columns() / GROUP);
        let wanted = self.first / GROUP..(self.first + self.out.columns()) / GROUP;
        for token in 0..self.out.lines() {
            let (factors, out) = (self.factors(token), self.out.line(token).as_mut_ptr().wrapping_sub(self.first));
            // Steps start on a multiple of the lanes, as decoding needs.
            for step in wanted.start / V::GROUPS..wanted.end.div_ceil(V::GROUPS) {
                let first = step * V::GROUPS;
                // SAFETY: the groups are in the rows, and only wanted ones are written. Formats with blocks of
                // eight groups never have fewer left than a vector holds.
                unsafe {
                    if wanted.start <= first && first + V::GROUPS <= wanted.end {
                        let sums = group_sums::<V, FORMAT>(rows, factors, first, V::GROUPS, self.upcoming);
                        write_groups::<V>(out.wrapping_add(first * GROUP), sums, 0..V::GROUPS, write);
                    } else {
                        let count = V::GROUPS.min(groups - first);
                        let sums = group_sums::<V, FORMAT>(rows, factors, first, count, self.upcoming);
                        let lanes = wanted.start.saturating_sub(first)..wanted.end - first;
                        write_groups::<V>(out.wrapping_add(first * GROUP), sums, lanes, write);
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn floats<V: Vector, const FORMAT: usize>(&mut self) {
        for token in (0..self.out.lines()).step_by(V::TOKENS) {
            // SAFETY: the conditions of `sums`; there are that many tokens left.
            unsafe {
                match (self.out.lines() - token).min(V::TOKENS) {
                    1 => self.float_tokens::<V, FORMAT, 1>(token),
                    2 => self.float_tokens::<V, FORMAT, 2>(token),
                    3 => self.float_tokens::<V, FORMAT, 3>(token),
                    _ => self.float_tokens::<V, FORMAT, 4>(token),
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn float_tokens<V: Vector, const FORMAT: usize, const TOKENS: usize>(&mut self, token: usize) {
        let (columns, step) = (self.out.columns(), 4 * V::WORDS);
        // SAFETY: the columns are whole groups, so at most two of the widest vectors are left over.
        unsafe {
            for index in 0..columns / step {
                self.float_tile::<V, FORMAT, TOKENS, 4>(token, index * step);
            }
            if step > GROUP && !columns.is_multiple_of(step) {
                self.float_tile::<V, FORMAT, TOKENS, 2>(token, columns - GROUP);
            }
        }
    }

    #[inline(always)]
    unsafe fn float_tile<V: Vector, const FORMAT: usize, const TOKENS: usize, const VECTORS: usize>(
        &mut self,
        first_token: usize,
        column: usize,
    ) {
        let (mut factors, first) = ([&[][..]; TOKENS], self.first + column);
        unrolled!(token < TOKENS => factors[token] = self.factors(first_token + token));
        // SAFETY: the tile's columns are in the rows.
        unsafe {
            let mut sums = [[V::splat(0.0); VECTORS]; TOKENS];
            for (row, _) in factors[0].iter().enumerate() {
                if row % 4 == 0 {
                    self.upcoming.fetch(const { lines(FORMAT, 4 * VECTORS * V::WORDS) });
                }
                let start = self.rows.start(row);
                unrolled!(vector < VECTORS => {
                    let weights = floats::<V, FORMAT>(start, first + vector * V::WORDS);
                    unrolled!(token < TOKENS => {
                        sums[token][vector] = V::mul_add(weights, V::splat(factors[token][row]), sums[token][vector]);
                    });
                });
            }
            unrolled!(token < TOKENS => {
                let out = self.out.line(first_token + token)[column..][..VECTORS * V::WORDS].as_mut_ptr();
                unrolled!(vector < VECTORS => {
                    write_vector::<V>(out.wrapping_add(vector * V::WORDS), sums[token][vector], self.write);
                });
            });
        }
    }
}

/// The sums for the first 16 columns of each of `count` groups, and for the second 16.
#[inline(always)]
unsafe fn group_sums<V: Vector, const FORMAT: usize>(
    rows: RowList<'_>,
    factors: &[f32],
    first: usize,
    count: usize,
    upcoming: &mut Upcoming,
) -> [[V::Floats; 4]; 2] {
    // Prefetches faster than the rows are read, because this kernel is the slowest and so has the most time to fill.
    upcoming.fetch((factors.len() * const { bytes(FORMAT, V::GROUPS * GROUP) * 9 / 4 }).div_ceil(CACHE_LINE));
    // SAFETY: there is a row for each factor, and the caller meets the conditions of `decode`.
    unsafe {
        let offsets = V::splat_int(const { repeated(offset::<V>(format_of(FORMAT))) });
        let (mut sums, mut mins) = ([[V::splat(0.0); 4]; 2], V::splat(0.0));
        for (row, &factor) in factors.iter().enumerate() {
            let (start, groups) = (rows.start(row), rows.columns() / GROUP);
            let scales = BlockScales::new::<FORMAT>(start, groups, first);
            let weights = decode::<V, FORMAT>(start, groups, first, count, &scales);
            if const { has_min(format_of(FORMAT)) } {
                mins = V::mul_add(weights.min, V::splat(-factor), mins);
            }
            unrolled!(half < 2 => {
                let quants = if const { has_signs_apart::<V>(format_of(FORMAT)) } {
                    V::negate_bytes(weights.quants[half], weights.signs[half])
                } else {
                    V::sub_bytes(weights.quants[half], offsets)
                };
                let scale = of_half::<V, FORMAT>(V::mul(weights.scale, V::splat(factor)), half);
                unrolled!(quarter < 4 => {
                    let values = V::to_floats(V::shuffle(quants, constant::<V>(&QUARTERS[quarter])));
                    sums[half][quarter] = V::mul_add(values, scale, sums[half][quarter]);
                });
            });
        }
        let unit = V::splat(FROM_TOP_BYTE);
        unrolled!(half < 2 => {
            let mins = of_half::<V, FORMAT>(mins, half);
            unrolled!(quarter < 4 => sums[half][quarter] = V::mul_add(sums[half][quarter], unit, mins));
            sums[half] = V::transpose_lanes(sums[half]);
        });
        sums
    }
}

/// One half's scale or minimum, in every word of its lane.
#[inline(always)]
unsafe fn of_half<V: Vector, const FORMAT: usize>(values: V::Floats, half: usize) -> V::Floats {
    if const { !is_split(format_of(FORMAT)) } {
        return values;
    }
    // SAFETY: the caller has the instruction set.
    unsafe { V::from_bits(V::shuffle(V::to_bits(values), constant::<V>(&SPREAD_WORD[2 * half]))) }
}

/// Writes some `lanes` of the result of [`group_sums`]. The columns of lane 0 would start at `out`.
#[inline(always)]
unsafe fn write_groups<V: Vector>(out: *mut f32, sums: [[V::Floats; 4]; 2], lanes: Range<usize>, write: Write) {
    unrolled!(vector < 4 => {
        let (lane, within) = (vector * V::WORDS / 16, vector * V::WORDS % 16);
        if lanes.contains(&lane) {
            let out = out.wrapping_add(lane * GROUP + within);
            // SAFETY: the caller has room for the groups of these lanes.
            unsafe { unrolled!(half < 2 => write_vector::<V>(out.wrapping_add(16 * half), sums[half][vector], write)) }
        }
    });
}

#[inline(always)]
unsafe fn write_vector<V: Vector>(out: *mut f32, sums: V::Floats, write: Write) {
    // SAFETY: the caller has room for a vector.
    unsafe { V::store(out, if write == Write::Add { V::add(V::load_f32(out.cast()), sums) } else { sums }) }
}
