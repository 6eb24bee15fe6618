//! From a packed row to weights: the plain decoder that every faster one is tested against.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Format, GROUP, pack};

/// One group of a quantised row: weight `j` is `scales[j / 16] * quants[j] - min`.
pub(crate) struct QuantisedGroup {
    pub quants: [i8; GROUP],
    pub scales: [f32; 2],
    pub min: f32,
}

impl QuantisedGroup {
    /// Decodes one of the `groups` of a packed row in a quantised format.
    #[inline]
    pub(crate) fn decode(format: Format, row: &[u8], groups: usize, group: usize) -> Self {
        let half_at = |offset| f16::from_le_bytes(bytes_at(row, offset)).to_f32();
        let word_at = |offset| u32::from_le_bytes(bytes_at(row, offset));
        let plain = |quants, scale| Self { quants, scales: [scale; 2], min: 0.0 };
        let nibbles = || -> [i8; GROUP] {
            let bytes: [u8; 16] = bytes_at(row, 16 * group);
            from_fn(|j| (bytes[j % 16] >> (4 * (j / 16)) & 15) as i8)
        };
        match format {
            Format::F32 | Format::F16 | Format::BF16 => unreachable!("{format} is not quantised"),
            Format::Q8_0 => plain(bytes_at(row, 32 * group).map(u8::cast_signed), half_at(32 * groups + 2 * group)),
            Format::Q4_0 => plain(nibbles().map(|q| q - 8), half_at(16 * groups + 2 * group)),
            Format::Q5_0 => {
                let (low, fifths) = (nibbles(), word_at(16 * groups + 4 * group));
                let fifth = |j: usize| (fifths >> (8 * (j % 4) + j / 4) & 1) as i8;
                plain(from_fn(|j| low[j] + 16 * fifth(j) - 16), half_at(20 * groups + 2 * group))
            }
            Format::Q4_K => {
                let (header, within) = (16 * groups + 16 * (group / 8), group % 8);
                let fields = u32::from(row[header + 4 + within]);
                let min = fields >> 6 | (word_at(header + 12) >> (4 * within) & 15) << 2;
                let scale = half_at(header) * (fields & 63) as f32;
                Self { quants: nibbles(), scales: [scale; 2], min: half_at(header + 2) * min as f32 }
            }
            Format::Q6_K => {
                let low = nibbles();
                let tops: [u32; 2] = from_fn(|half| word_at(16 * groups + 8 * group + 4 * half));
                let top = |j: usize| (tops[j / 16] >> (8 * (j % 4) + 2 * (j % 16 / 4)) & 3) as i8;
                let block_scale = half_at(26 * groups + 2 * (group / 8));
                let scales = bytes_at(row, 24 * groups + 2 * group).map(|scale| block_scale * f32::from(scale as i8));
                Self { quants: from_fn(|j| low[j] + 16 * top(j) - 32), scales, min: 0.0 }
            }
        }
    }

    pub(crate) fn weights(&self) -> [f32; GROUP] {
        from_fn(|j| self.scales[j / 16] * f32::from(self.quants[j]) - self.min)
    }
}

fn bytes_at<const N: usize>(row: &[u8], offset: usize) -> [u8; N] {
    *row[offset..].first_chunk().expect("the row holds all its planes")
}

/// Decodes a packed row of `out.len()` columns.
pub(crate) fn unpack(format: Format, packed_row: &[u8], out: &mut [f32]) {
    fn convert<const N: usize>(row: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
        for (bytes, out) in row.as_chunks().0[..out.len()].iter().zip(out) {
            *out = value(*bytes);
        }
    }
    assert!(out.len().is_multiple_of(format.block_weights()), "a row is whole blocks");
    match format {
        Format::F32 => convert(packed_row, out, f32::from_le_bytes),
        Format::F16 => convert(packed_row, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
        Format::BF16 => convert(packed_row, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        _ => {
            let groups = out.len() / GROUP;
            for (group, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
                *out = QuantisedGroup::decode(format, packed_row, groups, group).weights();
            }
        }
    }
}

/// Decodes `out.len()` weights from whole blocks as a file stores them.
pub(crate) fn dequantise(format: Format, file_bytes: &[u8], out: &mut [f32]) {
    /// Whole blocks of every format.
    const STEP: usize = 256;
    assert_eq!(file_bytes.len(), format.file_bytes(out.len()), "the blocks hold as many weights as `out`");
    if !format.is_quantised() {
        return unpack(format, file_bytes, out);
    }
    let mut packed = [0; Format::Q8_0.packed_bytes(STEP)];
    for (blocks, out) in file_bytes.chunks(format.file_bytes(STEP)).zip(out.chunks_mut(STEP)) {
        pack(format, blocks, &mut packed[..blocks.len()]);
        unpack(format, &packed, out);
    }
}
