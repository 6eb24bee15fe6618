//! From a file's blocks to a packed row, for the formats that have a codebook.

use std::array::from_fn;

use crate::format::block::planes::{next_plane, word};

/// Where the eight signs of a group's first run lie in its word. A later run's lie one bit higher each.
const SIGN_PLACES: [u32; 256] = {
    let mut places = [0; 256];
    let mut at = 0;
    while at < 8 * 256 {
        let (signs, weight) = (at / 8, at % 8);
        places[signs] |= (signs as u32 >> weight & 1) << (8 * (weight % 4) + 4 * (weight / 4));
        at += 1;
    }
    places
};

/// A group's word of signs, given a byte for each run of eight weights.
fn signs(runs: [u8; 4]) -> u32 {
    (0..4).fold(0, |signs, run| signs | SIGN_PLACES[usize::from(runs[run])] << run)
}

/// A group's even signs below a `spare` nibble, given the low seven signs of each run.
fn even_signs(runs: [u8; 4], spare: u32) -> u32 {
    // Each nibble becomes the XOR of itself and those below it. The eighth signs lie in the top one, which is dropped.
    let chained = [4, 8, 16].into_iter().fold(signs(runs), |signs, shift| signs ^ signs << shift);
    chained & 0x0fff_ffff | spare << 28
}

/// From a word of four times seven signs below a scale.
fn even_signs_and_scale(word: u32) -> [u8; 4] {
    even_signs(from_fn(|run| (word >> (7 * run)) as u8), word >> 28).to_le_bytes()
}

/// Four indices of `bits` each, end to end.
fn joined(indices: [u16; 4], bits: usize) -> u64 {
    (0..4).fold(0, |joined, run| joined | (u64::from(indices[run]) & ((1 << bits) - 1)) << (bits * run))
}

fn short(bytes: &[u8], index: usize) -> u16 {
    u16::from_le_bytes(bytes.as_chunks().0[index])
}

/// A block is f16 `d`, 64 low bytes of indices, their 64 ninth bits, 32 bytes of signs, and 8 nibbles of scales.
pub(crate) fn pack_iq3_s(blocks: &[[u8; 110]], mut planes: &mut [u8]) {
    let indices = next_plane::<64>(&mut planes, blocks.len());
    let sign_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let ninth_bits = next_plane::<8>(&mut planes, blocks.len());
    let scales = next_plane::<4>(&mut planes, blocks.len());
    let block_scales = next_plane::<2>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        block_scales[index].copy_from_slice(&block[..2]);
        indices[index].copy_from_slice(&block[2..66]);
        ninth_bits[index].copy_from_slice(&block[66..74]);
        for (group, &runs) in block[74..106].as_chunks().0.iter().enumerate() {
            sign_words[8 * index + group] = signs(runs).to_le_bytes();
        }
        scales[index].copy_from_slice(&block[106..]);
    }
}

/// A block is f16 `d`, 64 indices, and a word of signs and scale for each group.
pub(crate) fn pack_iq3_xxs(blocks: &[[u8; 98]], mut planes: &mut [u8]) {
    let indices = next_plane::<64>(&mut planes, blocks.len());
    let sign_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let block_scales = next_plane::<2>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        block_scales[index].copy_from_slice(&block[..2]);
        indices[index].copy_from_slice(&block[2..66]);
        for group in 0..8 {
            sign_words[8 * index + group] = even_signs_and_scale(word(&block[66..], group));
        }
    }
}

/// A block is f16 `d`, 32 low bytes of indices, 32 of signs, the indices' 32 top crumbs, and 16 nibbles of scales.
pub(crate) fn pack_iq2_s(blocks: &[[u8; 82]], mut planes: &mut [u8]) {
    let index_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let sign_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let index_tops = next_plane::<8>(&mut planes, blocks.len());
    let scales = next_plane::<8>(&mut planes, blocks.len());
    let block_scales = next_plane::<2>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        block_scales[index].copy_from_slice(&block[..2]);
        for group in 0..8 {
            let (lows, tops) = (&block[2 + 4 * group..][..4], block[66 + group]);
            let indices = joined(from_fn(|run| u16::from_le_bytes([lows[run], tops >> (2 * run)])), 10);
            index_words[8 * index + group] = (indices as u32).to_le_bytes();
            index_tops[index][group] = (indices >> 32) as u8;
            sign_words[8 * index + group] = signs(block[34..].as_chunks().0[group]).to_le_bytes();
        }
        scales[index].copy_from_slice(&block[74..]);
    }
}

/// A block is f16 `d`, 32 u16 of an index below seven signs, and 16 nibbles of scales.
pub(crate) fn pack_iq2_xs(blocks: &[[u8; 74]], mut planes: &mut [u8]) {
    let index_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let sign_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let scales = next_plane::<8>(&mut planes, blocks.len());
    let block_scales = next_plane::<2>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        block_scales[index].copy_from_slice(&block[..2]);
        for group in 0..8 {
            let runs = from_fn(|run| short(&block[2..], 4 * group + run));
            let indices = joined(runs, 9);
            index_words[8 * index + group] = (indices as u32).to_le_bytes();
            let signs = even_signs(runs.map(|run| (run >> 9) as u8), (indices >> 32) as u32);
            sign_words[8 * index + group] = signs.to_le_bytes();
        }
        scales[index].copy_from_slice(&block[66..]);
    }
}

/// A block is f16 `d`, then for each group four indices and a word of signs and scale.
pub(crate) fn pack_iq2_xxs(blocks: &[[u8; 66]], mut planes: &mut [u8]) {
    let index_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let sign_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let block_scales = next_plane::<2>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        block_scales[index].copy_from_slice(&block[..2]);
        for group in 0..8 {
            index_words[8 * index + group] = word(&block[2..], 2 * group).to_le_bytes();
            sign_words[8 * index + group] = even_signs_and_scale(word(&block[2..], 2 * group + 1));
        }
    }
}

/// A group of IQ1 as its u32 and its u16, given its indices' low bytes and their tops, which start `pitch` bits apart.
fn iq1_fields(lows: &[u8], tops: u16, pitch: usize, spare: u16) -> ([u8; 4], [u8; 2]) {
    let indices = joined(from_fn(|run| u16::from(lows[run]) | tops >> (pitch * run) << 8), 11);
    ((indices as u32).to_le_bytes(), ((indices >> 32) as u16 | spare << 12).to_le_bytes())
}

/// A block is f16 `d`, 32 low bytes of indices, and a u16 for each group: four times three top bits, a scale of three
/// bits, and the sign of its shift.
pub(crate) fn pack_iq1_s(blocks: &[[u8; 50]], mut planes: &mut [u8]) {
    let index_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let index_tops = next_plane::<2>(&mut planes, 8 * blocks.len());
    let block_scales = next_plane::<2>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        block_scales[index].copy_from_slice(&block[..2]);
        for group in 0..8 {
            let (at, tops) = (8 * index + group, short(&block[34..], group));
            (index_words[at], index_tops[at]) = iq1_fields(&block[2 + 4 * group..], tops, 3, tops >> 12);
        }
    }
}

/// A block is 32 low bytes of indices, a nibble for each of three top bits below the sign of a shift, and four u16
/// of four scales below a nibble of f16 `d`.
pub(crate) fn pack_iq1_m(blocks: &[[u8; 56]], mut planes: &mut [u8]) {
    let index_words = next_plane::<4>(&mut planes, 8 * blocks.len());
    let index_tops = next_plane::<2>(&mut planes, 8 * blocks.len());
    let headers = next_plane::<8>(&mut planes, blocks.len());
    for (index, block) in blocks.iter().enumerate() {
        for group in 0..8 {
            let (at, tops) = (8 * index + group, short(&block[32..], group));
            let shifts = (0..4).fold(0, |shifts, run| shifts | (tops >> (4 * run + 3) & 1) << run);
            (index_words[at], index_tops[at]) = iq1_fields(&block[4 * group..], tops, 4, shifts);
        }
        let fields = from_fn(|quarter| short(&block[48..], quarter));
        headers[index] = (joined(fields, 12) | joined(fields.map(|field| field >> 12), 4) << 48).to_le_bytes();
    }
}
