//! Sums of scaled rows. A few columns' sums stay in registers while every row goes by.

use super::decode::{Table, constant, decode, floats, format_of, lines, offset, with_format};
use super::vector::{Vector, unrolled};
use super::{Factors, Write};
use crate::cpu::disjoint::Tile;
use crate::cpu::prefetch::Upcoming;
use crate::cpu::rows::RowList;
use crate::format::block::{Format, GROUP};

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
/// Undoes reading a byte at the top of a word.
const FROM_TOP_BYTE: f32 = 1.0 / 16_777_216.0;

/// # Safety
/// The instruction set is present.
#[inline(always)]
pub(super) unsafe fn sums<V: Vector>(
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
    // SAFETY: the constant is the rows' own format, and the columns have been checked.
    with_format!(rows.format(), FORMAT => unsafe {
        if const { format_of(FORMAT).is_quantised() } { job.quantised::<V, FORMAT>() } else { job.floats::<V, FORMAT>() }
    });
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
    unsafe fn write<V: Vector>(&mut self, token: usize, column: usize, sums: V::Floats) {
        let out = self.out.line(token)[column..][..V::WORDS].as_mut_ptr();
        // SAFETY: `out` has room for a vector.
        unsafe { V::store(out, if self.write == Write::Add { V::add(V::load_f32(out.cast()), sums) } else { sums }) }
    }

    #[inline(always)]
    unsafe fn quantised<V: Vector, const FORMAT: usize>(&mut self) {
        let (groups, wanted) =
            (self.rows.columns() / GROUP, self.first / GROUP..(self.first + self.out.columns()) / GROUP);
        for token in 0..self.out.lines() {
            // Steps start on a multiple of the lanes, as decoding needs.
            for first in (wanted.start - wanted.start % V::GROUPS..wanted.end).step_by(V::GROUPS) {
                // SAFETY: the groups are in the rows. Only formats whose blocks are single groups can have fewer left.
                unsafe {
                    let halves = if const { format_of(FORMAT).block_weights() > GROUP } || first + V::GROUPS <= groups {
                        self.group_sums::<V, FORMAT>(token, first, V::GROUPS)
                    } else {
                        self.group_sums::<V, FORMAT>(token, first, groups - first)
                    };
                    unrolled!(half < 2 => unrolled!(vector < 4 => {
                        let (group, within) = (first + vector * V::WORDS / 16, vector * V::WORDS % 16);
                        if wanted.contains(&group) {
                            self.write::<V>(token, (group - wanted.start) * GROUP + 16 * half + within, halves[half][vector]);
                        }
                    }));
                }
            }
        }
    }

    /// The sums for the first 16 columns of each of `count` groups, and for the second 16.
    #[inline(always)]
    unsafe fn group_sums<V: Vector, const FORMAT: usize>(
        &mut self,
        token: usize,
        first: usize,
        count: usize,
    ) -> [[V::Floats; 4]; 2] {
        let groups = self.rows.columns() / GROUP;
        // SAFETY: the caller meets the conditions of `decode`.
        unsafe {
            let offsets = V::splat_int(const { offset(format_of(FORMAT)) * 0x0101_0101 });
            let (mut sums, mut mins) = ([[V::splat(0.0); 4]; 2], V::splat(0.0));
            for (row, &factor) in self.factors(token).iter().enumerate() {
                self.upcoming.fetch(const { lines(FORMAT, V::GROUPS * GROUP) });
                let (weights, factor) =
                    (decode::<V, FORMAT>(self.rows.start(row), groups, first, count), V::splat(factor));
                if const { matches!(format_of(FORMAT), Format::Q4_K) } {
                    mins = V::mul_add(weights.min, factor, mins);
                }
                unrolled!(half < 2 => {
                    let (quants, scale) = (V::sub_bytes(weights.quants[half], offsets), V::mul(weights.scales[half], factor));
                    unrolled!(quarter < 4 => {
                        let values = V::to_floats(V::shuffle(quants, constant::<V>(&QUARTERS[quarter])));
                        sums[half][quarter] = V::mul_add(values, scale, sums[half][quarter]);
                    });
                });
            }
            unrolled!(half < 2 => {
                unrolled!(quarter < 4 => sums[half][quarter] = V::sub(V::mul(sums[half][quarter], V::splat(FROM_TOP_BYTE)), mins));
                sums[half] = V::transpose_lanes(sums[half]);
            });
            sums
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
                self.upcoming.fetch(const { lines(FORMAT, VECTORS * V::WORDS) });
                let start = self.rows.start(row);
                unrolled!(vector < VECTORS => {
                    let weights = floats::<V, FORMAT>(start, first + vector * V::WORDS);
                    unrolled!(token < TOKENS => {
                        sums[token][vector] = V::mul_add(weights, V::splat(factors[token][row]), sums[token][vector]);
                    });
                });
            }
            unrolled!(token < TOKENS => unrolled!(vector < VECTORS => {
                self.write::<V>(first_token + token, column + vector * V::WORDS, sums[token][vector]);
            }));
        }
    }
}
