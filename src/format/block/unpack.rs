//! From a packed row to weights: the plain decoder that every faster one is tested against.

use std::array::from_fn;

use half::{bf16, f16};

use super::planes::bytes_at;
use super::{FP4_LEVELS, Format, GROUP, IQ4_LEVELS, codebook, pack};

/// One group of a quantised row: weight `j` is `scales[j / 16] * quants[j] - mins[j / 16]`.
pub(crate) struct QuantisedGroup {
    pub quants: [i8; GROUP],
    pub scales: [f32; 2],
    pub mins: [f32; 2],
}

impl QuantisedGroup {
    /// Decodes one of the `groups` of a packed row in a quantised format.
    #[inline]
    pub(crate) fn decode(format: Format, row: &[u8], groups: usize, group: usize) -> Self {
        let half_at = |offset| f16::from_le_bytes(bytes_at(row, offset)).to_f32();
        let word_at = |offset| u32::from_le_bytes(bytes_at(row, offset));
        let (block, within) = (group / 8, group % 8);
        let plain = |quants, scale| Self { quants, scales: [scale; 2], mins: [0.0; 2] };
        let shifted = |quants, at| Self { quants, scales: [half_at(at); 2], mins: [-half_at(at + 2); 2] };
        let fields = |at, bits: usize, skipped: usize| -> [i8; GROUP] {
            let bytes: [u8; 16] = bytes_at(row, at);
            from_fn(|j| (bytes[j % 16] >> (skipped + bits * (j / 16)) & ((1 << bits) - 1)) as i8)
        };
        let nibbles = || fields(16 * group, 4, 0);
        let crumbs = || fields(16 * (group / 2), 2, 4 * (group % 2));
        let with_top_bits = |low: [i8; GROUP], plane: usize, worth: i8| -> [i8; GROUP] {
            let tops = word_at(plane + 4 * group);
            from_fn(|j| low[j] + worth * (tops >> (8 * (j % 4) + j / 4) & 1) as i8)
        };
        let five_bits = |plane| with_top_bits(nibbles(), plane, 16);
        let levels = |table: [i8; 16]| nibbles().map(|q| table[q as usize]);
        match format {
            Format::F32 | Format::F16 | Format::BF16 => unreachable!("{format} is not quantised"),
            Format::Q8_0 => plain(bytes_at(row, 32 * group).map(u8::cast_signed), half_at(32 * groups + 2 * group)),
            Format::Q4_0 => plain(nibbles().map(|q| q - 8), half_at(16 * groups + 2 * group)),
            Format::Q4_1 => shifted(nibbles(), 16 * groups + 4 * group),
            Format::Q5_0 => plain(five_bits(16 * groups).map(|q| q - 16), half_at(20 * groups + 2 * group)),
            Format::Q5_1 => shifted(five_bits(16 * groups), 20 * groups + 4 * group),
            Format::Q2_K => {
                let (halves, header) = (bytes_at(row, 8 * groups + 2 * group), 10 * groups + 4 * block);
                let scales = halves.map(|byte| half_at(header) * f32::from(byte & 15));
                Self { quants: crumbs(), scales, mins: halves.map(|byte| half_at(header + 2) * f32::from(byte >> 4)) }
            }
            Format::Q3_K => {
                let block_scale = half_at(13 * groups + groups / 2 + 2 * block);
                let fields = u16::from_le_bytes(bytes_at(row, 12 * groups + 3 * group / 2)) >> (4 * (group % 2));
                let scales = [10, 4].map(|above| block_scale * f32::from((fields << above).cast_signed() >> 10));
                Self { quants: with_top_bits(crumbs(), 8 * groups, 4).map(|q| q - 4), scales, mins: [0.0; 2] }
            }
            Format::Q4_K | Format::Q5_K => {
                let header = 16 * groups + 16 * block;
                let byte = u32::from(row[header + 4 + within]);
                let [scale, min] =
                    [byte & 63, byte >> 6 | (word_at(header + 12) >> (4 * within) & 15) << 2].map(|it| it as f32);
                let quants = if format == Format::Q5_K { five_bits(18 * groups) } else { nibbles() };
                Self { quants, scales: [half_at(header) * scale; 2], mins: [half_at(header + 2) * min; 2] }
            }
            Format::Q6_K => {
                let low = nibbles();
                let tops: [u32; 2] = from_fn(|half| word_at(16 * groups + 8 * group + 4 * half));
                let top = |j: usize| (tops[j / 16] >> (8 * (j % 4) + 2 * (j % 16 / 4)) & 3) as i8;
                let block_scale = half_at(26 * groups + 2 * block);
                let scales = bytes_at(row, 24 * groups + 2 * group).map(|scale| block_scale * f32::from(scale as i8));
                Self { quants: from_fn(|j| low[j] + 16 * top(j) - 32), scales, mins: [0.0; 2] }
            }
            Format::IQ4_NL => plain(levels(IQ4_LEVELS), half_at(16 * groups + 2 * group)),
            Format::IQ4_XS => {
                let header = 16 * groups + 8 * block;
                let scale = word_at(header + 4) >> (4 * within) & 15 | (word_at(header) >> (16 + 2 * within) & 3) << 4;
                plain(levels(IQ4_LEVELS), half_at(header) * (scale as f32 - 32.0))
            }
            Format::MXFP4 => {
                let exponent = u32::from(row[16 * groups + group]);
                // The two least scales are subnormal.
                let bits = if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 };
                plain(levels(FP4_LEVELS), f32::from_bits(bits))
            }
            Format::Q2_0 => plain(crumbs().map(|q| q - 1), half_at(8 * groups + 2 * (group / 2))),
            Format::IQ3_S
            | Format::IQ3_XXS
            | Format::IQ2_S
            | Format::IQ2_XS
            | Format::IQ2_XXS
            | Format::IQ1_S
            | Format::IQ1_M => {
                let (quants, scales) = codebook::unpack::decode(format, row, groups, group);
                Self { quants, scales, mins: [0.0; 2] }
            }
        }
    }

    pub(crate) fn weights(&self) -> [f32; GROUP] {
        from_fn(|j| self.scales[j / 16] * f32::from(self.quants[j]) - self.mins[j / 16])
    }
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
