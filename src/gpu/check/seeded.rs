//! A layer of a 70B model's size, made from counters just as `benches/reference_layer.py` makes it.

use std::ops::Range;

use crate::format::block::{Format, GROUP};
use crate::plan::RowLayout;

pub(super) const WIDTH: usize = 8192;
pub(super) const NEURONS: usize = 28672;
pub(super) const RANK: usize = 1024;

/// Each has counters of its own.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Input,
    Reduce,
    Expand,
    Gate,
    Up,
    Down,
}

/// MurmurHash3's last step.
fn word(part: Part, index: usize) -> u32 {
    let mut word = (part as u32) << 28 | index as u32;
    word = (word ^ word >> 16).wrapping_mul(0x85eb_ca6b);
    word = (word ^ word >> 13).wrapping_mul(0xc2b2_ae35);
    word ^ word >> 16
}

pub(super) fn input() -> Vec<f32> {
    (0..WIDTH).map(|index| (word(Part::Input, index) >> 8) as f32 / (1 << 23) as f32 - 1.0).collect()
}

/// Of the row of the `index`th of so many `parts` that lie side by side.
pub(super) fn layout(rows: usize, columns: usize, index: usize, parts: usize) -> RowLayout {
    let bytes = Format::Q4_0.packed_bytes(columns);
    RowLayout { format: Format::Q4_0, rows, columns, start: index * bytes, stride: parts * bytes }
}

/// Packs those `rows` of the `parts` side by side. A group takes five words: four of nibbles, and one for its scale.
pub(super) fn write(parts: &[Part], rows: Range<usize>, columns: usize, out: &mut [u8]) {
    let groups = columns / GROUP;
    let all = rows.flat_map(|row| parts.iter().map(move |&part| (part, row)));
    for ((part, row), out) in all.zip(out.chunks_exact_mut(Format::Q4_0.packed_bytes(columns))) {
        let (nibbles, scales) = out.split_at_mut(16 * groups);
        for (group, (nibbles, scale)) in nibbles.chunks_exact_mut(16).zip(scales.as_chunks_mut().0).enumerate() {
            let first = 5 * (row * groups + group);
            (first..).zip(nibbles.as_chunks_mut().0).for_each(|(index, out)| *out = word(part, index).to_le_bytes());
            // An f16 of either sign, between 2⁻⁷ and 2⁻⁶.
            *scale = (word(part, first + 4) as u16 & 0x83ff | 0x2000).to_le_bytes();
        }
    }
}
