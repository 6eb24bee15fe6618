//! From a file's blocks to a packed row. Every weight passes through here on load.

use std::array::from_fn;

use super::Format;
use super::codebook::pack::{pack_iq1_m, pack_iq1_s, pack_iq2_s, pack_iq2_xs, pack_iq2_xxs, pack_iq3_s, pack_iq3_xxs};
use super::planes::{next_plane, word};

const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
const LOW_CRUMBS: u32 = 0x0303_0303;

/// Packs whole blocks into one row of [`Format::packed_bytes`], and zeroes the rest of `out`.
pub(crate) fn pack(format: Format, file_bytes: &[u8], out: &mut [u8]) {
    assert!(file_bytes.len().is_multiple_of(format.block_bytes()), "a row is whole blocks");
    let (planes, padding) = out.split_at_mut(file_bytes.len());
    match format {
        Format::F32 | Format::F16 | Format::BF16 => planes.copy_from_slice(file_bytes),
        Format::Q8_0 => pack_scale_and_quants::<34, 32>(file_bytes.as_chunks().0, planes),
        Format::Q4_0 | Format::IQ4_NL => pack_scale_and_quants::<18, 16>(file_bytes.as_chunks().0, planes),
        Format::Q4_1 => pack_scale_and_quants::<20, 16>(file_bytes.as_chunks().0, planes),
        Format::Q5_0 => pack_five_bits::<22, 2>(file_bytes.as_chunks().0, planes),
        Format::Q5_1 => pack_five_bits::<24, 4>(file_bytes.as_chunks().0, planes),
        Format::Q2_K => pack_q2_k(file_bytes.as_chunks().0, planes),
        Format::Q3_K => pack_q3_k(file_bytes.as_chunks().0, planes),
        Format::Q4_K => pack_q4_k::<144>(file_bytes.as_chunks().0, planes),
        Format::Q5_K => pack_q5_k(file_bytes.as_chunks().0, planes),
        Format::Q6_K => pack_q6_k(file_bytes.as_chunks().0, planes),
        Format::IQ4_XS => pack_scale_and_quants::<136, 128>(file_bytes.as_chunks().0, planes),
        Format::MXFP4 => pack_scale_and_quants::<17, 16>(file_bytes.as_chunks().0, planes),
        Format::IQ3_S => pack_iq3_s(file_bytes.as_chunks().0, planes),
        Format::IQ3_XXS => pack_iq3_xxs(file_bytes.as_chunks().0, planes),
        Format::IQ2_S => pack_iq2_s(file_bytes.as_chunks().0, planes),
        Format::IQ2_XS => pack_iq2_xs(file_bytes.as_chunks().0, planes),
        Format::IQ2_XXS => pack_iq2_xxs(file_bytes.as_chunks().0, planes),
        Format::IQ1_S => pack_iq1_s(file_bytes.as_chunks().0, planes),
        Format::IQ1_M => pack_iq1_m(file_bytes.as_chunks().0, planes),
        Format::Q2_0 => pack_q2_0(file_bytes.as_chunks().0, planes),
    }
    padding.fill(0);
}

/// Writes a group's 16 nibble bytes, given the nibbles at `shift` of 32 bytes, one for each weight.
fn pair_nibbles(bytes: &[u8], shift: usize, out: &mut [u8; 16]) {
    let nibbles = |index| word(bytes, index) >> shift & LOW_NIBBLES;
    let words: [[u8; 4]; 4] = from_fn(|index| (nibbles(index) | nibbles(index + 4) << 4).to_le_bytes());
    out.copy_from_slice(words.as_flattened());
}

/// Writes a block's crumb bytes, given 32 bytes for each four groups: one for each weight, with a crumb for each group.
fn pair_crumbs(bytes: &[u8], out: &mut [u8; 64]) {
    for (index, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let (pair, k) = (index / 4, index % 4);
        let [low, high] = [k, k + 4].map(|k| word(&bytes[32 * (pair / 2)..], k) >> (4 * (pair % 2)));
        let even = low & LOW_CRUMBS | (high & LOW_CRUMBS) << 2;
        let odd = low >> 2 & LOW_CRUMBS | high & LOW_CRUMBS << 2;
        *out = (even | odd << 4).to_le_bytes();
    }
}

/// Writes a block's top bits, given 32 bytes: one for each weight, with a bit for each group.
fn gather_top_bits(bytes: &[u8], out: &mut [u8; 32]) {
    for (group, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        *out = (0..8).fold(0, |top, k| top | (word(bytes, k) >> group & 0x0101_0101) << k).to_le_bytes();
    }
}

/// A block is its scales, then quants that are already in packed order.
fn pack_scale_and_quants<const BLOCK: usize, const QUANTS: usize>(blocks: &[[u8; BLOCK]], mut planes: &mut [u8]) {
    let quants = next_plane::<QUANTS>(&mut planes, blocks.len());
    for ((block, quants), scales) in blocks.iter().zip(quants).zip(planes.chunks_exact_mut(BLOCK - QUANTS)) {
        scales.copy_from_slice(&block[..BLOCK - QUANTS]);
        quants.copy_from_slice(&block[BLOCK - QUANTS..]);
    }
}

/// A block is its scales, a u32 whose bit `j` belongs to weight `j`, and 16 nibble bytes.
fn pack_five_bits<const BLOCK: usize, const SCALES: usize>(blocks: &[[u8; BLOCK]], mut planes: &mut [u8]) {
    let nibbles = next_plane::<16>(&mut planes, blocks.len());
    let tops = next_plane::<4>(&mut planes, blocks.len());
    let scales = next_plane::<SCALES>(&mut planes, blocks.len());
    for (((block, nibbles), tops), scales) in blocks.iter().zip(nibbles).zip(tops).zip(scales) {
        scales.copy_from_slice(&block[..SCALES]);
        let bits = word(&block[SCALES..], 0);
        *tops = from_fn(|byte| every_fourth_bit(bits >> byte));
        nibbles.copy_from_slice(&block[SCALES + 4..]);
    }
}

/// Gathers bits 0, 4, … 28 into a byte.
fn every_fourth_bit(bits: u32) -> u8 {
    let ones = bits & 0x1111_1111;
    let twos = (ones | ones >> 3) & 0x0303_0303;
    let fours = (twos | twos >> 6) & 0x000f_000f;
    (fours | fours >> 12) as u8
}

/// A block is f16 `d`, then 64 crumbs in the order of their weights.
fn pack_q2_0(blocks: &[[u8; 18]], mut planes: &mut [u8]) {
    let crumbs = next_plane::<16>(&mut planes, blocks.len());
    let scales = next_plane::<2>(&mut planes, blocks.len());
    for ((block, crumbs), scale) in blocks.iter().zip(crumbs).zip(scales) {
        scale.copy_from_slice(&block[..2]);
        for (k, out) in crumbs.as_chunks_mut().0.iter_mut().enumerate() {
            // Four weights from each half of the two groups, as a square of crumbs that is then transposed.
            let square = u32::from_le_bytes(from_fn(|half| block[2 + 4 * half + k]));
            let near = (square ^ square >> 6) & 0x00cc_00cc;
            let square = square ^ near ^ near << 6;
            let far = (square ^ square >> 12) & 0x0000_f0f0;
            *out = (square ^ far ^ far << 12).to_le_bytes();
        }
    }
}

/// A block is 16 bytes of scales and minimums, 64 bytes of crumbs, and f16 `d` and `dmin`.
fn pack_q2_k(blocks: &[[u8; 84]], mut planes: &mut [u8]) {
    let crumbs = next_plane::<64>(&mut planes, blocks.len());
    let scales = next_plane::<16>(&mut planes, blocks.len());
    let block_scales = next_plane::<4>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        scales[index].copy_from_slice(&block[..16]);
        pair_crumbs(&block[16..80], &mut crumbs[index]);
        block_scales[index].copy_from_slice(&block[80..]);
    }
}

/// A block is 32 bytes of top bits, 64 of crumbs, 8 of the scales' low nibbles, 4 of their top crumbs, and f16 `d`.
fn pack_q3_k(blocks: &[[u8; 110]], mut planes: &mut [u8]) {
    let crumbs = next_plane::<64>(&mut planes, blocks.len());
    let tops = next_plane::<32>(&mut planes, blocks.len());
    let scales = next_plane::<12>(&mut planes, blocks.len());
    let block_scales = next_plane::<2>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        gather_top_bits(&block[..32], &mut tops[index]);
        pair_crumbs(&block[32..96], &mut crumbs[index]);
        let scale = |i: usize| block[96 + i % 8] >> (4 * (i / 8)) & 15 | (block[104 + i % 4] >> (2 * (i / 4)) & 3) << 4;
        // The file adds 32 to each, so flipping that bit gives its two's complement.
        let fields = (0..16).fold(0, |fields, i| fields | u128::from(scale(i) ^ 32) << (6 * i));
        scales[index].copy_from_slice(&fields.to_le_bytes()[..12]);
        block_scales[index].copy_from_slice(&block[108..]);
    }
}

/// A block starts with f16 `d` and `dmin` and 12 bytes of scales and minimums.
/// It ends with 32 bytes for each two groups.
fn pack_q4_k<const BLOCK: usize>(blocks: &[[u8; BLOCK]], mut planes: &mut [u8]) {
    let nibbles = next_plane::<128>(&mut planes, blocks.len());
    let headers = next_plane::<16>(&mut planes, blocks.len());
    for ((block, nibbles), header) in blocks.iter().zip(nibbles).zip(headers) {
        header[..4].copy_from_slice(&block[..4]);
        let fields = &block[4..16];
        let mut high_mins = 0;
        for (group, nibbles) in nibbles.as_chunks_mut().0.iter_mut().enumerate() {
            pair_nibbles(&block[BLOCK - 128 + 32 * (group / 2)..], 4 * (group % 2), nibbles);
            // The last four groups borrow their top bits from the bytes of the first four.
            let (scale, min) = if group < 4 {
                (fields[group] & 63, fields[group + 4] & 63)
            } else {
                let low = fields[group + 4];
                (low & 15 | fields[group - 4] >> 6 << 4, low >> 4 | fields[group] >> 6 << 4)
            };
            header[4 + group] = scale | min << 6;
            high_mins |= u32::from(min >> 2) << (4 * group);
        }
        header[12..].copy_from_slice(&high_mins.to_le_bytes());
    }
}

/// A block is one of Q4_K, with 32 bytes of top bits before the nibbles.
fn pack_q5_k(blocks: &[[u8; 176]], planes: &mut [u8]) {
    let (planes, tops) = planes.split_at_mut(144 * blocks.len());
    pack_q4_k(blocks, planes);
    for (block, tops) in blocks.iter().zip(tops.as_chunks_mut().0) {
        gather_top_bits(&block[16..48], tops);
    }
}

/// A block is 64 nibble bytes for each four groups, 32 bytes of top bits for each four, 16 scales, and f16 `d`.
fn pack_q6_k(blocks: &[[u8; 210]], mut planes: &mut [u8]) {
    let nibbles = next_plane::<128>(&mut planes, blocks.len());
    let tops = next_plane::<64>(&mut planes, blocks.len());
    let scales = next_plane::<16>(&mut planes, blocks.len());
    let block_scales = next_plane::<2>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        for group in 0..8 {
            let (four, within) = (group / 4, group % 4);
            let low_bits = &block[64 * four + 32 * (within % 2)..];
            pair_nibbles(low_bits, 4 * (within / 2), &mut nibbles[index].as_chunks_mut().0[group]);
            for half in 0..2 {
                let top_bits = |k| word(&block[128 + 32 * four..], 4 * half + k) >> (2 * within) & LOW_CRUMBS;
                let top = (0..4).fold(0, |top, k| top | top_bits(k) << (2 * k));
                tops[index].as_chunks_mut().0[2 * group + half] = top.to_le_bytes();
            }
        }
        scales[index].copy_from_slice(&block[192..208]);
        block_scales[index].copy_from_slice(&block[208..]);
    }
}
