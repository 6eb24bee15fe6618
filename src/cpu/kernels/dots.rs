//! GEMV and GEMM: dot products of rows with tokens, in tiles that share each load and each decoding step.
//!
//! A product is summed in the same order whatever tile it is in, so batching changes no bit.

use std::mem::offset_of;

use super::Write;
use super::block_scales::{BlockScales, has_block_scales, sharing_vectors};
use super::decode::{decode, floats, lines};
use super::groups::{Groups, format_of, has_min, has_signs_apart, is_signed, is_split, offset, repeated};
use super::vector::{Vector, unrolled};
use crate::cpu::activations::{ActivationsView, FEW_TOKENS, Quad};
use crate::cpu::disjoint::Tile;
use crate::cpu::prefetch::Upcoming;
use crate::cpu::rows::RowList;
use crate::format::block::{Format, GROUP};

/// # Safety
/// The instruction set is present, and `FORMAT` is that of the rows.
#[inline(always)]
pub(super) unsafe fn dots<V: Vector, const FORMAT: usize>(
    rows: RowList<'_>,
    input: ActivationsView<'_>,
    out: &mut Tile<'_>,
    write: Write,
    upcoming: &mut Upcoming,
) {
    assert_eq!(rows.columns(), input.columns, "rows are as long as their input");
    let mut job = Job { rows, input, out, write, upcoming, pace: 0 };
    // SAFETY: rows and tokens have the same length.
    unsafe { job.run::<V, FORMAT>() }
}

struct Job<'a, 'b> {
    rows: RowList<'a>,
    input: ActivationsView<'a>,
    out: &'a mut Tile<'b>,
    write: Write,
    upcoming: &'a mut Upcoming,
    /// Prefetches come `2^pace` times less often than for one token, since each row is read so many times.
    pace: u32,
}

impl Job<'_, '_> {
    #[inline(always)]
    unsafe fn run<V: Vector, const FORMAT: usize>(&mut self) {
        let (rows, tokens) = (self.rows.len(), self.input.count);
        let (tiled_rows, tiled_tokens) = (rows - rows % 4, tokens - tokens % V::TOKENS);
        self.pace = (tokens / V::TOKENS + tokens % V::TOKENS).max(1).ilog2();
        // A few tokens wait for memory, so all of them use a tile's rows while the next ones arrive. Many tokens wait
        // for arithmetic, so each tile of them stays in the first-level cache while the rows go by.
        let sweep_rows = if tokens <= FEW_TOKENS { 4 } else { tiled_rows.max(4) };
        // SAFETY: the conditions of `dots`; every tile lies within the rows and the tokens.
        unsafe {
            for first_row in (0..tiled_rows).step_by(sweep_rows) {
                for token in (0..tiled_tokens).step_by(V::TOKENS) {
                    for row in (first_row..first_row + sweep_rows).step_by(4) {
                        if const { V::TOKENS == 4 } {
                            self.tile::<V, FORMAT, 4, 4>(row, token);
                        } else {
                            self.tile::<V, FORMAT, 4, 2>(row, token);
                        }
                    }
                }
                for token in tiled_tokens..tokens {
                    if const { format_of(FORMAT).codebook().is_some() } {
                        for row in first_row..first_row + sweep_rows {
                            self.tile::<V, FORMAT, 1, 1>(row, token);
                        }
                    } else {
                        for row in (first_row..first_row + sweep_rows).step_by(4) {
                            self.tile::<V, FORMAT, 4, 1>(row, token);
                        }
                    }
                }
            }
            for token in 0..tokens {
                for row in tiled_rows..rows {
                    self.tile::<V, FORMAT, 1, 1>(row, token);
                }
            }
        }
    }

    /// Prefetches in pace with the steps of `columns`. Each fetch has a cost, so it covers several lines.
    #[inline(always)]
    fn prefetch<const FORMAT: usize, const ROWS: usize>(&mut self, step: usize, columns: usize) {
        let least_weights = const { if format_of(FORMAT).is_quantised() { 512 } else { 128 } };
        // A fetch covers at least what one step reads.
        let weights = least_weights.max(ROWS * columns);
        if step & (((weights / (ROWS * columns)) << self.pace) - 1) == 0 {
            if const { format_of(FORMAT).is_quantised() } && self.upcoming.before_sums {
                self.upcoming.fetch(lines(FORMAT, weights * 2 / 3));
            } else {
                self.upcoming.fetch(lines(FORMAT, weights));
            }
        }
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, const FORMAT: usize, const ROWS: usize, const TOKENS: usize>(
        &mut self,
        first_row: usize,
        first_token: usize,
    ) {
        let groups = self.rows.columns().div_ceil(GROUP);
        let (mut rows, mut tokens) = ([std::ptr::null(); ROWS], [std::ptr::null::<u8>(); TOKENS]);
        unrolled!(row < ROWS => rows[row] = self.rows.start(first_row + row));
        // SAFETY: each row has `groups` groups, and each token has as many, padded to whole quads.
        unsafe {
            let mut sums = [[V::splat(0.0); 4]; TOKENS];
            if const { format_of(FORMAT).is_quantised() } {
                unrolled!(token < TOKENS => tokens[token] = self.input.quads(first_token + token).as_ptr().cast());
                let vectors = const { step_vectors::<V>(format_of(FORMAT), ROWS) };
                let mut scales = [BlockScales::zero(); ROWS];
                for step in 0..groups / (vectors * V::GROUPS) {
                    self.prefetch::<FORMAT, ROWS>(step, vectors * V::GROUPS * GROUP);
                    let step_start = step.wrapping_mul(vectors * V::GROUPS);
                    unrolled!(row < ROWS => scales[row] = BlockScales::new::<FORMAT>(rows[row], groups, step_start));
                    unrolled!(vector < const { step_vectors::<V>(format_of(FORMAT), ROWS) } => {
                        let first = step_start.wrapping_add(vector * V::GROUPS);
                        add_groups::<V, FORMAT, ROWS, TOKENS>(&mut sums, rows, &scales, tokens, groups, first, V::GROUPS);
                    });
                }
                let left = groups % V::GROUPS;
                if const { format_of(FORMAT).block_weights() < V::GROUPS * GROUP } && left > 0 {
                    self.prefetch::<FORMAT, ROWS>(groups / V::GROUPS, V::GROUPS * GROUP);
                    add_groups::<V, FORMAT, ROWS, TOKENS>(
                        &mut sums,
                        rows,
                        &scales,
                        tokens,
                        groups,
                        groups - left,
                        left,
                    );
                }
            } else {
                unrolled!(token < TOKENS => tokens[token] = self.input.floats(first_token + token).as_ptr().cast());
                for step in 0..groups * GROUP / V::WORDS {
                    self.prefetch::<FORMAT, ROWS>(step, V::WORDS);
                    let column = step.wrapping_mul(V::WORDS);
                    unrolled!(row < ROWS => {
                        let weights = floats::<V, FORMAT>(rows[row], column);
                        unrolled!(token < TOKENS => {
                            let values = V::load_f32(tokens[token].wrapping_add(column.wrapping_mul(4)));
                            sums[token][row] = V::mul_add(weights, values, sums[token][row]);
                        });
                    });
                }
            }
            unrolled!(token < TOKENS => {
                let totals = V::totals(sums[token]);
                let out = &mut self.out.line(first_token + token)[first_row..][..ROWS];
                unrolled!(row < ROWS => self.write.apply(&mut out[row], totals[row]));
            });
        }
    }
}

/// The vectors that one step of a tile takes from each of its `rows`.
///
/// Look-ups in a codebook leave no registers for several rows. So for one token such rows go singly, and a step takes
/// up to a whole block, whose scale is then read once. Where vectors share [`BlockScales`], a step takes all of them.
const fn step_vectors<V: Vector>(format: Format, rows: usize) -> usize {
    if has_block_scales(format) {
        return sharing_vectors::<V>();
    }
    match (format.codebook(), rows, V::GROUPS) {
        (Some(_), 1, 4) => 2,
        (Some(_), 1, _) => 4,
        _ => 1,
    }
}

/// Adds the products of `count` groups from `first` on.
#[inline(always)]
unsafe fn add_groups<V: Vector, const FORMAT: usize, const ROWS: usize, const TOKENS: usize>(
    sums: &mut [[V::Floats; 4]; TOKENS],
    rows: [*const u8; ROWS],
    scales: &[BlockScales<V>; ROWS],
    tokens: [*const u8; TOKENS],
    groups: usize,
    first: usize,
    count: usize,
) {
    let lanes = (first / 4).wrapping_mul(size_of::<Quad>()).wrapping_add(first % 4 * 16);
    // SAFETY: the groups are in the rows, and `first` is a multiple of the lanes, so they stay within one quad.
    unsafe {
        unrolled!(row < ROWS => {
            let weights = decode::<V, FORMAT>(rows[row], groups, first, count, &scales[row]);
            unrolled!(token < TOKENS => {
                let lanes = tokens[token].wrapping_add(lanes);
                sums[token][row] = add_product::<V, FORMAT>(sums[token][row], &weights, lanes);
            });
        });
    }
}

/// Adds the product of decoded `weights` with one token to `sum`.
/// `lanes` is the address of a quad, plus 16 bytes for each group to skip.
#[inline(always)]
unsafe fn add_product<V: Vector, const FORMAT: usize>(
    sum: V::Floats,
    weights: &Groups<V>,
    lanes: *const u8,
) -> V::Floats {
    // SAFETY: each field of the quad has a vector's worth of lanes from there on.
    unsafe {
        let low = V::load(lanes.wrapping_add(offset_of!(Quad, low)), V::GROUPS);
        let high = V::load(lanes.wrapping_add(offset_of!(Quad, high)), V::GROUPS);
        let scale = V::load_f32(lanes.wrapping_add(offset_of!(Quad, scales)));
        let mut value_sums = V::load(lanes.wrapping_add(offset_of!(Quad, sums)), V::GROUPS);
        let (zero, mut quants, mut values) = (V::splat_int(0), weights.quants, [low, high]);
        let mut signs = weights.signs;
        if const { is_split(format_of(FORMAT)) } {
            // Each word then sums within one half, as its scale needs.
            (quants, signs, values) = (V::zip_halves(quants), V::zip_halves(signs), V::zip_halves(values));
            value_sums = V::dot_pair(zero, [V::splat_int(repeated(1)); 2], values);
        }
        if const { has_min(format_of(FORMAT)) } {
            let scaled = V::mul(V::to_floats(V::dot_pair(zero, quants, values)), weights.scale);
            return V::mul_add(
                V::mul_add(weights.min, V::to_floats(V::sub_ints(zero, value_sums)), scaled),
                scale,
                sum,
            );
        }
        let products = if const { has_signs_apart::<V>(format_of(FORMAT)) } {
            V::dot_pair(zero, quants, [V::negate_bytes(values[0], signs[0]), V::negate_bytes(values[1], signs[1])])
        } else if const { !is_signed::<V>(format_of(FORMAT)) } {
            V::dot_pair(times_minus::<V>(value_sums, const { offset::<V>(format_of(FORMAT)) }), quants, values)
        } else if V::UNSIGNED_DOT {
            let sign = V::splat_int(repeated(0x80));
            V::dot_pair(times_minus::<V>(value_sums, 128), [V::xor(quants[0], sign), V::xor(quants[1], sign)], values)
        } else {
            V::dot_signed(V::dot_signed(zero, quants[0], values[0]), quants[1], values[1])
        };
        V::mul_add(V::to_floats(products), V::mul(weights.scale, scale), sum)
    }
}

#[inline(always)]
unsafe fn times_minus<V: Vector>(words: V::Ints, power_of_two: u8) -> V::Ints {
    // SAFETY: the caller has the instruction set.
    unsafe { V::sub_ints(V::splat_int(0), V::shift_left(words, V::splat_int(power_of_two.trailing_zeros() as i32))) }
}
