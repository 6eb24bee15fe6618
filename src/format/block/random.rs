//! Random rows for checking every kernel.

use half::f16;
use rand::RngExt;
use rand_pcg::Pcg64;

use super::{Format, quantise};

/// A size that stays below the least normal f16, 6.1e-5, when it is 1.4 times as large.
const SUBNORMAL: f32 = 4.3e-5;

/// A row as a file stores it, with every quant bit random: weights of about 0.05, with a mean of about zero.
pub(crate) fn random_row(format: Format, columns: usize, rng: &mut Pcg64) -> Vec<u8> {
    row_of_size(format, columns, false, rng)
}

/// As [`random_row`], but so small that every f16 in it is subnormal. A format with no f16 gives an ordinary row.
pub(crate) fn subnormal_row(format: Format, columns: usize, rng: &mut Pcg64) -> Vec<u8> {
    row_of_size(format, columns, true, rng)
}

fn row_of_size(format: Format, columns: usize, subnormal: bool, rng: &mut Pcg64) -> Vec<u8> {
    let mut row = vec![0; format.file_bytes(columns)];
    // Each f16 field's offset in the block, and its typical size.
    let scales: &[(usize, f32)] = match format {
        Format::F32 | Format::F16 | Format::BF16 => {
            let most = if subnormal && format == Format::F16 { 1.4 * SUBNORMAL } else { 0.09 };
            let values: Vec<f32> = (0..columns).map(|_| rng.random_range(-most..most)).collect();
            quantise(format, &values, &mut row);
            return row;
        }
        Format::Q8_0 => &[(0, 7e-4)],
        Format::Q4_0 => &[(0, 1e-2)],
        Format::Q4_1 => &[(0, 9.4e-3), (2, -7e-2)],
        Format::Q5_0 => &[(0, 5e-3)],
        Format::Q5_1 => &[(0, 4.7e-3), (2, -7.2e-2)],
        Format::Q2_K => &[(80, 3.4e-3), (82, 5.1e-3)],
        Format::Q3_K => &[(108, 1.1e-3)],
        Format::Q4_K => &[(0, 1.8e-4), (2, 1.3e-3)],
        Format::Q5_K => &[(0, 8.9e-5), (2, 1.38e-3)],
        Format::Q6_K => &[(208, 3.6e-5)],
        Format::IQ4_NL => &[(0, 7.2e-4)],
        Format::IQ4_XS => &[(0, 3.9e-5)],
        Format::MXFP4 => &[],
        Format::IQ3_S => &[(0, 3.5e-4)],
        Format::IQ3_XXS => &[(0, 3.4e-4)],
        Format::IQ2_S | Format::IQ2_XS | Format::IQ2_XXS => &[(0, 9.5e-4)],
        Format::IQ1_S => &[(0, 6.8e-3)],
        // Its `d` is the top nibbles of the four u16 from there on.
        Format::IQ1_M => &[(48, 6.8e-3)],
        Format::Q2_0 => &[(0, 4e-2)],
    };
    let largest = scales.iter().map(|(_, size)| size.abs()).fold(0.0, f32::max);
    let shrink = if subnormal { SUBNORMAL / largest } else { 1.0 };
    rng.fill(&mut row[..]);
    for block in row.chunks_exact_mut(format.block_bytes()) {
        if format == Format::MXFP4 {
            block[0] = rng.random_range(119..=122);
        }
        let sign = if rng.random() { 1.0 } else { -1.0 };
        for &(offset, size) in scales {
            let scale = f16::from_f32(sign * shrink * size * rng.random_range(0.6..1.4));
            if format == Format::IQ1_M {
                for (nibble, field) in block[offset..].chunks_exact_mut(2).enumerate() {
                    field[1] = field[1] & 15 | ((scale.to_bits() >> (4 * nibble)) as u8) << 4;
                }
            } else {
                block[offset..offset + 2].copy_from_slice(&scale.to_le_bytes());
            }
        }
    }
    row
}
