use std::path::Path;

use rand::SeedableRng;
use rand_pcg::Pcg64;

use super::*;
use crate::format::gguf::Gguf;

fn decoded(format: Format, file_bytes: &[u8]) -> Vec<f32> {
    let mut weights = vec![0.0; file_bytes.len() / format.block_bytes() * format.block_weights()];
    dequantise(format, file_bytes, &mut weights);
    weights
}

#[test]
fn every_format_decodes_bit_for_bit_as_the_gguf_package_for_python_does() {
    let file = Gguf::open(Path::new("tests/blocks/blocks.gguf")).unwrap();
    let bits = |name: String, format: Format| -> Vec<u32> {
        let tensor = &file.tensors[&name];
        assert_eq!((&tensor.format, &tensor.shape[..]), (&Ok(format), &[768][..]));
        let bytes = tensor.file.read(tensor.offset..tensor.offset + format.file_bytes(768)).unwrap();
        decoded(format, &bytes).into_iter().map(f32::to_bits).collect()
    };
    for format in Format::ALL {
        assert_eq!(bits(format!("{format}"), format), bits(format!("{format}.decoded"), Format::F32), "{format}");
    }
}

#[test]
fn every_codebook_has_the_entries_of_the_gguf_package_for_python() {
    let file = Gguf::open(Path::new("tests/blocks/blocks.gguf")).unwrap();
    for format in Format::ALL {
        let checksum = format.codebook().map(|codebook| {
            let weights = 0..codebook.width * codebook.entries.len();
            let digits = weights.map(|at| codebook.digit(at / codebook.width, at % codebook.width) as u32);
            u64::from(digits.fold(0u32, |sum, digit| sum.wrapping_mul(31).wrapping_add(digit)))
        });
        assert_eq!(checksum, file.metadata.integer(&format!("{format}.codebook")).unwrap(), "{format}");
    }
}

#[test]
fn a_packed_row_holds_the_weights_of_its_blocks_then_zeros() {
    let mut rng = Pcg64::seed_from_u64(1);
    for format in Format::ALL {
        for blocks in [1, 3, 37] {
            let columns = blocks * format.block_weights();
            let row = random_row(format, columns, &mut rng);
            let mut packed = vec![0xff; format.packed_bytes(columns)];
            pack(format, &row, &mut packed);
            assert!(packed[row.len()..].iter().all(|&byte| byte == 0), "{format}");

            let mut weights = vec![0.0; columns];
            unpack(format, &packed, &mut weights);
            let block_by_block: Vec<f32> =
                row.chunks(format.block_bytes()).flat_map(|block| decoded(format, block)).collect();
            assert_eq!(weights, block_by_block, "{format}");
        }
    }
}

#[test]
fn random_rows_have_the_size_and_mean_that_tolerances_assume() {
    let mut rng = Pcg64::seed_from_u64(2);
    for format in Format::ALL {
        let weights = decoded(format, &random_row(format, 16384, &mut rng));
        let mean = weights.iter().sum::<f32>() / 16384.0;
        let size = (weights.iter().map(|weight| weight * weight).sum::<f32>() / 16384.0).sqrt();
        assert!(mean.abs() < 0.005 && (0.04..0.06).contains(&size), "{format}: mean {mean}, size {size}");
    }
}

#[test]
fn a_nan_spoils_its_own_block_only() {
    for format in [Format::Q8_0, Format::Q4_0] {
        let mut values = [0.25; 64];
        values[7] = f32::NAN;
        let mut bytes = vec![0; format.file_bytes(64)];
        quantise(format, &values, &mut bytes);
        let weights = decoded(format, &bytes);
        assert!(weights[..32].iter().all(|weight| weight.is_nan()), "{format}");
        assert!(weights[32..].iter().all(|weight| (weight - 0.25).abs() < 1e-3), "{format}");
    }
}
