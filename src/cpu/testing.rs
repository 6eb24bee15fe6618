//! Random inputs, and plain references in f64, for the tests of this module.

use rand::RngExt;
use rand_pcg::Pcg64;

use super::Rows;
use crate::format::block::{Format, pack, random_row, unpack};

/// Packed rows, with NaNs between them for any kernel that strays.
pub(super) struct Matrix {
    bytes: Vec<u8>,
    format: Format,
    columns: usize,
    /// `[row][column]`.
    pub weights: Vec<Vec<f32>>,
}

const GAP: usize = 16;

impl Matrix {
    pub(super) fn random(format: Format, rows: usize, columns: usize, rng: &mut Pcg64) -> Self {
        Self::from_file_rows(format, columns, (0..rows).map(|_| random_row(format, columns, rng)))
    }

    pub(super) fn from_file_rows(format: Format, columns: usize, rows: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let (mut bytes, mut weights) = (Vec::new(), Vec::new());
        for row in rows {
            let (mut packed, mut values) = (vec![0; format.packed_bytes(columns)], vec![0.0; columns]);
            pack(format, &row, &mut packed);
            unpack(format, &packed, &mut values);
            bytes.extend(packed.into_iter().chain([0xff; GAP]));
            weights.push(values);
        }
        Self { bytes, format, columns, weights }
    }

    pub(super) fn rows(&self) -> Rows<'_> {
        let Self { ref bytes, format, columns, .. } = *self;
        Rows { bytes, format, columns, rows: self.weights.len(), stride: format.packed_bytes(columns) + GAP }
    }

    pub(super) fn times(&self, token: &[f32]) -> Vec<f32> {
        self.weights.iter().map(|row| dot(row, token)).collect()
    }
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

pub(super) fn random_values(count: usize, rng: &mut Pcg64) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

/// Every value is within `tolerance` times the largest that is expected.
#[track_caller]
pub(super) fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, case: &str) {
    assert_eq!(found.len(), expected.len(), "{case}");
    let limit = tolerance * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= limit, "{case}: value {index} is {found}, not {expected}");
    }
}
