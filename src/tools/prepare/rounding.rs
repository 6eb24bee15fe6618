//! Quantises blocks of many neurons at once, and searches for each block's best scale.
//!
//! Each neuron has a lane, so weights that come by output need no transposing and no sum crosses lanes.

use std::array::from_fn;

use half::f16;
use pulp::{Arch, Simd, WithSimd};

use crate::format::block::{self, Format};

pub(super) const LANES: usize = 16;
/// One output's weight for each of some neurons.
pub(super) type Lanes = [f32; LANES];
/// A byte for each lane, the first lowest.
type Bytes = u128;

const ONES: Bytes = Bytes::from_le_bytes([1; LANES]);
/// Scales that are tried. They put the largest weight between these shares of the last level.
const CANDIDATES: usize = 24;
const REACH: [f32; 2] = [0.85, 1.08];
/// Adding it leaves the nearest integer in a float's low bits.
const SHIFT: f32 = 12_582_912.0;

/// Encodes [`Format::cut_columns`] `weights` of each lane. Lane `i` goes to `out[i * stride..]`.
pub(super) fn encode(format: Format, weights: &[Lanes], out: &mut [u8], stride: usize) {
    let mut scatter = |block: &[Bytes]| {
        for (lane, out) in out.chunks_mut(stride).take(LANES).enumerate() {
            out.iter_mut().zip(block).for_each(|(out, bytes)| *out = bytes.to_le_bytes()[lane]);
        }
    };
    match format {
        Format::Q4_0 => scatter(&q4_0(weights)),
        Format::Q5_0 => scatter(&q5_0(weights)),
        Format::Q6_K => scatter(&q6_k(weights)),
        _ => {
            for lane in 0..LANES {
                let values: [f32; block::GROUP] = from_fn(|index| weights[index][lane]);
                block::quantise(format, &values, &mut out[lane * stride..][..format.file_bytes(values.len())]);
            }
        }
    }
}

fn q4_0(weights: &[Lanes]) -> [Bytes; 18] {
    let (mut block, mut levels) = ([0; 18], [0; 32]);
    round(weights, store_scales(best_scales(weights, 8.0), &mut block), 8.0, &mut levels);
    store_nibbles(&levels[..16], &levels[16..], &mut block[2..]);
    block
}

fn q5_0(weights: &[Lanes]) -> [Bytes; 22] {
    let (mut block, mut levels) = ([0; 22], [0; 32]);
    round(weights, store_scales(best_scales(weights, 16.0), &mut block), 16.0, &mut levels);
    for (index, levels) in levels.iter().enumerate() {
        block[2 + index / 8] |= (levels >> 4 & ONES) << (index % 8);
    }
    store_nibbles(&levels[..16], &levels[16..], &mut block[6..]);
    block
}

fn q6_k(weights: &[Lanes]) -> [Bytes; 210] {
    let (mut block, mut levels) = ([0; 210], [0; 256]);
    let scales: [Lanes; 16] = from_fn(|part| best_scales(&weights[16 * part..][..16], 32.0));
    let extreme = |lane: usize| scales.iter().map(|it| it[lane]).max_by(|a, b| a.abs().total_cmp(&b.abs()));
    let step = store_scales(from_fn(|lane| extreme(lane).unwrap_or(0.0) / -128.0), &mut block[208..]);
    round(&scales, step, 128.0, &mut block[192..208]);
    for (part, (weights, levels)) in weights.chunks(16).zip(levels.chunks_mut(16)).enumerate() {
        // Unlike the weights, the scales are stored with a sign.
        block[192 + part] ^= 128 * ONES;
        let steps = block[192 + part].to_le_bytes();
        round(weights, from_fn(|lane| f32::from(steps[lane].cast_signed()) * step[lane]), 32.0, levels);
    }
    for (half, levels) in levels.chunks(128).enumerate() {
        store_nibbles(&levels[..64], &levels[64..], &mut block[64 * half..]);
        for (index, levels) in levels.iter().enumerate() {
            block[128 + 32 * half + index % 32] |= (levels >> 4 & (3 * ONES)) << (index / 32 * 2);
        }
    }
    block
}

/// Writes the two bytes of each scale as an f16, and returns what they hold.
fn store_scales(scales: Lanes, out: &mut [Bytes]) -> Lanes {
    let halves = scales.map(f16::from_f32);
    for (byte, out) in out[..2].iter_mut().enumerate() {
        *out = Bytes::from_le_bytes(halves.map(|half| half.to_le_bytes()[byte]));
    }
    halves.map(f16::to_f32)
}

fn store_nibbles(low: &[Bytes], high: &[Bytes], out: &mut [Bytes]) {
    for ((low, high), out) in low.iter().zip(high).zip(out) {
        *out = low & (15 * ONES) | (high & (15 * ONES)) << 4;
    }
}

/// The scales that leave the least squared error, of those tried, with levels from `-half` to `half - 1`.
fn best_scales(weights: &[Lanes], half: f32) -> Lanes {
    Arch::new().dispatch(Search { weights, half })
}

/// Writes the levels at `scales`, counted from `-half`.
fn round(weights: &[Lanes], scales: Lanes, half: f32, out: &mut [Bytes]) {
    Arch::new().dispatch(Round { weights, scales, half, out });
}

struct Search<'a> {
    weights: &'a [Lanes],
    half: f32,
}

impl WithSimd for Search<'_> {
    type Output = Lanes;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Lanes {
        let (mut scales, zero) = ([0.0; LANES], simd.splat_f32s(0.0));
        for (part, best_scale) in S::as_mut_simd_f32s(&mut scales).0.iter_mut().enumerate() {
            let (mut extreme, mut best_gain) = (zero, zero);
            for weights in self.weights {
                let weights = vector::<S>(weights, part);
                let is_larger = simd.greater_than_f32s(magnitude(simd, weights), magnitude(simd, extreme));
                extreme = select(simd, is_larger, weights, extreme);
            }
            let unit = simd.mul_f32s(simd.splat_f32s(-self.half), reciprocal(simd, extreme));
            for candidate in 0..CANDIDATES {
                let reach = REACH[0] + (REACH[1] - REACH[0]) * candidate as f32 / (CANDIDATES - 1) as f32;
                let inverse = simd.mul_f32s(unit, simd.splat_f32s(reach));
                let (mut products, mut squares) = (zero, zero);
                for weights in self.weights {
                    let weights = vector::<S>(weights, part);
                    let levels = level(simd, simd.mul_f32s(weights, inverse), self.half);
                    products = simd.add_f32s(products, simd.mul_f32s(levels, weights));
                    squares = simd.add_f32s(squares, simd.mul_f32s(levels, levels));
                }
                // The least-squares scale for these levels, and the squared error that it removes.
                let scale = simd.mul_f32s(products, reciprocal(simd, squares));
                let gain = simd.mul_f32s(scale, products);
                *best_scale = select(simd, simd.greater_than_f32s(gain, best_gain), scale, *best_scale);
                best_gain = simd.max_f32s(gain, best_gain);
            }
        }
        scales
    }
}

struct Round<'a> {
    weights: &'a [Lanes],
    scales: Lanes,
    half: f32,
    out: &'a mut [Bytes],
}

impl WithSimd for Round<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (mut inverse, mut shifted) = (self.scales, [0.0; LANES]);
        for inverse in S::as_mut_simd_f32s(&mut inverse).0 {
            *inverse = reciprocal(simd, *inverse);
        }
        for (weights, out) in self.weights.iter().zip(self.out) {
            for (part, shifted) in S::as_mut_simd_f32s(&mut shifted).0.iter_mut().enumerate() {
                let scaled = simd.mul_f32s(vector::<S>(weights, part), vector::<S>(&inverse, part));
                *shifted = simd.add_f32s(level(simd, scaled, self.half), simd.splat_f32s(self.half + SHIFT));
            }
            *out = Bytes::from_le_bytes(shifted.map(|value| value.to_bits() as u8));
        }
    }
}

#[inline(always)]
fn vector<S: Simd>(lanes: &Lanes, part: usize) -> S::f32s {
    S::as_simd_f32s(lanes).0[part]
}

/// The nearest level from `-half` to `half - 1`.
#[inline(always)]
fn level<S: Simd>(simd: S, values: S::f32s, half: f32) -> S::f32s {
    let clamped = simd.min_f32s(simd.max_f32s(values, simd.splat_f32s(-half)), simd.splat_f32s(half - 1.0));
    simd.sub_f32s(simd.add_f32s(clamped, simd.splat_f32s(SHIFT)), simd.splat_f32s(SHIFT))
}

/// Zero where it would overflow.
#[inline(always)]
fn reciprocal<S: Simd>(simd: S, values: S::f32s) -> S::f32s {
    let is_usable = simd.greater_than_f32s(magnitude(simd, values), simd.splat_f32s(1e-30));
    select(simd, is_usable, simd.div_f32s(simd.splat_f32s(1.0), values), simd.splat_f32s(0.0))
}

/// pulp's own versions of this and of `select` may not be inlined, and then run without the instruction set.
#[inline(always)]
fn magnitude<S: Simd>(simd: S, values: S::f32s) -> S::f32s {
    simd.max_f32s(values, simd.sub_f32s(simd.splat_f32s(0.0), values))
}

#[inline(always)]
fn select<S: Simd>(simd: S, mask: S::m32s, if_true: S::f32s, if_false: S::f32s) -> S::f32s {
    bytemuck::cast(simd.select_u32s(mask, bytemuck::cast(if_true), bytemuck::cast(if_false)))
}
