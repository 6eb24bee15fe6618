//! From floats to a file's blocks, rounded as llama.cpp rounds them.
//!
//! There are no branches, library calls or saturating casts in the loops, so that they vectorise on any target.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Format, GROUP};

/// Encodes `values` as a file stores them. `format` is a float format, Q8_0 or Q4_0.
/// A NaN among the values of a block makes its scale NaN.
pub(crate) fn quantise(format: Format, values: &[f32], file_bytes_out: &mut [u8]) {
    fn encode<const WEIGHTS: usize, const BYTES: usize>(
        values: &[f32],
        out: &mut [u8],
        block: impl Fn(&[f32; WEIGHTS]) -> [u8; BYTES],
    ) {
        for (values, out) in values.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
            *out = block(values);
        }
    }
    assert!(values.len().is_multiple_of(format.block_weights()), "a row is whole blocks");
    assert_eq!(file_bytes_out.len(), format.file_bytes(values.len()), "the blocks hold all the values");
    match format {
        Format::F32 => encode(values, file_bytes_out, |[value]| value.to_le_bytes()),
        Format::F16 => encode(values, file_bytes_out, |&[value]| f16::from_f32(value).to_le_bytes()),
        Format::BF16 => encode(values, file_bytes_out, |&[value]| bf16::from_f32(value).to_le_bytes()),
        Format::Q8_0 => encode(values, file_bytes_out, q8_0_block),
        Format::Q4_0 => encode(values, file_bytes_out, q4_0_block),
        _ => unreachable!("{format} is read, never written"),
    }
}

/// The largest absolute value, or NaN if there is one: as integers, NaNs sort above infinity.
#[inline]
pub(crate) fn largest_magnitude(values: &[f32; GROUP]) -> f32 {
    let bits = values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits().cast_signed()));
    f32::from_bits(bits.cast_unsigned())
}

fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Rounds down a value from 0 to 255.
fn floor(value: f32) -> u8 {
    // Adding 2²³ leaves the nearest integer in the low bits.
    const SHIFT: f32 = 8_388_608.0;
    let shifted = value + SHIFT;
    shifted.to_bits().wrapping_sub(u32::from(shifted - SHIFT > value)) as u8
}

fn q8_0_block(values: &[f32; GROUP]) -> [u8; 34] {
    let scale = largest_magnitude(values) / 127.0;
    let inverse = reciprocal(scale);
    let mut block = [0; 34];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (value, quant) in values.iter().zip(&mut block[2..]) {
        // Halves round away from zero. Adding a full half would also round up the float just below one.
        let magnitude = floor((value * inverse).abs() + 0.5f32.next_down());
        *quant = if *value < 0.0 { magnitude.wrapping_neg() } else { magnitude };
    }
    block
}

fn q4_0_block(values: &[f32; GROUP]) -> [u8; 18] {
    // The first value of the largest magnitude becomes -8.
    let magnitude = largest_magnitude(values);
    let occurs = |wanted: f32| values.iter().fold(false, |found, value| found | (*value == wanted));
    let extreme = match (occurs(magnitude), occurs(-magnitude)) {
        (true, true) if magnitude > 0.0 => *values.iter().find(|value| value.abs() == magnitude).unwrap_or(&magnitude),
        (false, true) => -magnitude,
        _ => magnitude,
    };
    let scale = extreme / -8.0;
    let inverse = reciprocal(scale);
    let quants: [u8; GROUP] = from_fn(|j| floor(values[j] * inverse + 8.5).min(15));
    let mut block = [0; 18];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (j, nibbles) in block[2..].iter_mut().enumerate() {
        *nibbles = quants[j] | quants[j + 16] << 4;
    }
    block
}
