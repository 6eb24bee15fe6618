//! Quantises blocks of many neurons at once, and searches for each block's best scale.
//!
//! Each neuron has a lane, so weights that come by output need no transposing and no sum crosses lanes.

use std::array::from_fn;

use half::f16;

use crate::format::block::{self, Format};

pub(super) const LANES: usize = 16;
/// One output's weight for each of some neurons.
pub(super) type Lanes = [f32; LANES];
type Bytes = [u8; LANES];

/// Scales that are tried. They put the largest weight between these shares of the last level.
const CANDIDATES: usize = 24;
const REACH: [f32; 2] = [0.85, 1.08];

/// Encodes [`Format::cut_columns`] `weights` of each lane. Lane `i` goes to `out[i * stride..]`.
#[inline(always)]
pub(super) fn encode(format: Format, weights: &[Lanes], out: &mut [u8], stride: usize) {
    #[inline(always)]
    fn scatter(block: &[Bytes], out: &mut [u8], stride: usize) {
        for lane in 0..LANES {
            out[lane * stride..][..block.len()].iter_mut().zip(block).for_each(|(out, bytes)| *out = bytes[lane]);
        }
    }
    match format {
        Format::Q4_0 => scatter(&q4_0(weights), out, stride),
        Format::Q5_0 => scatter(&q5_0(weights), out, stride),
        Format::Q6_K => scatter(&q6_k(weights), out, stride),
        _ => {
            for lane in 0..LANES {
                let values: [f32; block::GROUP] = from_fn(|index| weights[index][lane]);
                block::quantise(format, &values, &mut out[lane * stride..][..format.file_bytes(values.len())]);
            }
        }
    }
}

/// As `from_fn`, but sure to be compiled for the caller's instruction set.
#[inline(always)]
fn each<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut lanes = [T::default(); LANES];
    for (lane, out) in lanes.iter_mut().enumerate() {
        *out = value(lane);
    }
    lanes
}

/// Adding it leaves the nearest integer in a float's low bits.
const SHIFT: f32 = 12_582_912.0;

/// The nearest level from `-half` to `half - 1`.
#[inline(always)]
fn level(value: f32, half: f32) -> f32 {
    let value = if value < -half { -half } else { value };
    (if value > half - 1.0 { half - 1.0 } else { value } + SHIFT) - SHIFT
}

#[inline(always)]
fn reciprocal(value: f32) -> f32 {
    if value.abs() < 1e-30 { 0.0 } else { 1.0 / value }
}

/// The value of the largest magnitude.
#[inline(always)]
fn extreme(values: &[Lanes]) -> Lanes {
    let mut found = [0.0f32; LANES];
    for values in values {
        found = each(|lane| if values[lane].abs() > found[lane].abs() { values[lane] } else { found[lane] });
    }
    found
}

/// The scale that leaves the least squared error, of those tried.
#[inline(always)]
fn best_scale(weights: &[Lanes], half: f32) -> Lanes {
    let extreme = extreme(weights);
    let unit = each(|lane| -half * reciprocal(extreme[lane]));
    let (mut scales, mut gains) = ([0.0; LANES], [0.0; LANES]);
    for candidate in 0..CANDIDATES {
        let reach = REACH[0] + (REACH[1] - REACH[0]) * candidate as f32 / (CANDIDATES - 1) as f32;
        let inverse = each(|lane| unit[lane] * reach);
        let (mut products, mut squares) = ([0.0; LANES], [0.0; LANES]);
        for weights in weights {
            let levels = each(|lane| level(weights[lane] * inverse[lane], half));
            products = each(|lane| products[lane] + levels[lane] * weights[lane]);
            squares = each(|lane| squares[lane] + levels[lane] * levels[lane]);
        }
        // The least-squares scale for these levels, and the squared error that it removes.
        let scale = each(|lane| products[lane] * reciprocal(squares[lane]));
        let gain = each(|lane| scale[lane] * products[lane]);
        scales = each(|lane| if gain[lane] > gains[lane] { scale[lane] } else { scales[lane] });
        gains = each(|lane| if gain[lane] > gains[lane] { gain[lane] } else { gains[lane] });
    }
    scales
}

/// Writes the levels at `scales`, counted from `-half`.
#[inline(always)]
fn round(weights: &[Lanes], scales: Lanes, half: f32, out: &mut [Bytes]) {
    let inverse = each(|lane| reciprocal(scales[lane]));
    for (weights, out) in weights.iter().zip(out) {
        *out = each(|lane| (level(weights[lane] * inverse[lane], half) + (half + SHIFT)).to_bits() as u8);
    }
}

/// Writes the two bytes of each scale as an f16, and returns what they hold.
#[inline(always)]
fn store_scales(scales: Lanes, out: &mut [Bytes]) -> Lanes {
    let halves = each(|lane| f16::from_f32(scales[lane]));
    for (byte, out) in out[..2].iter_mut().enumerate() {
        *out = each(|lane| halves[lane].to_le_bytes()[byte]);
    }
    each(|lane| halves[lane].to_f32())
}

#[inline(always)]
fn store_nibbles(low: &[Bytes], high: &[Bytes], out: &mut [Bytes]) {
    for ((low, high), out) in low.iter().zip(high).zip(out) {
        *out = each(|lane| low[lane] & 15 | high[lane] << 4);
    }
}

#[inline(always)]
fn q4_0(weights: &[Lanes]) -> [Bytes; 18] {
    let (mut block, mut levels) = ([[0; LANES]; 18], [[0; LANES]; 32]);
    round(weights, store_scales(best_scale(weights, 8.0), &mut block), 8.0, &mut levels);
    store_nibbles(&levels[..16], &levels[16..], &mut block[2..]);
    block
}

#[inline(always)]
fn q5_0(weights: &[Lanes]) -> [Bytes; 22] {
    let (mut block, mut levels) = ([[0; LANES]; 22], [[0; LANES]; 32]);
    round(weights, store_scales(best_scale(weights, 16.0), &mut block), 16.0, &mut levels);
    for (index, levels) in levels.iter().enumerate() {
        let fifths = &mut block[2 + index / 8];
        *fifths = each(|lane| fifths[lane] | levels[lane] >> 4 << (index % 8));
    }
    store_nibbles(&levels[..16], &levels[16..], &mut block[6..]);
    block
}

#[inline(always)]
fn q6_k(weights: &[Lanes]) -> [Bytes; 210] {
    let (mut block, mut levels, mut scales) = ([[0; LANES]; 210], [[0; LANES]; 256], [[0.0; LANES]; 16]);
    for (weights, scale) in weights.chunks(16).zip(&mut scales) {
        *scale = best_scale(weights, 32.0);
    }
    let largest = extreme(&scales);
    let step = store_scales(each(|lane| largest[lane] / -128.0), &mut block[208..]);
    for (part, (weights, levels)) in weights.chunks(16).zip(levels.chunks_mut(16)).enumerate() {
        let steps = each(|lane| level(scales[part][lane] * reciprocal(step[lane]), 128.0));
        block[192 + part] = each(|lane| (steps[lane] + SHIFT).to_bits() as u8);
        round(weights, each(|lane| steps[lane] * step[lane]), 32.0, levels);
    }
    for (half, levels) in levels.chunks(128).enumerate() {
        store_nibbles(&levels[..64], &levels[64..], &mut block[64 * half..]);
        for (index, levels) in levels.iter().enumerate() {
            let tops = &mut block[128 + 32 * half + index % 32];
            *tops = each(|lane| tops[lane] | levels[lane] >> 4 << (index / 32 * 2));
        }
    }
    block
}
