//! What changes from one forward pass to the next, as `lib/batch.wgsl` reads it.

use bytemuck::{Pod, Zeroable};

use crate::plan::{BATCH_BYTES, MAX_CHUNK, MAX_SEGMENTS, POOLS};

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RowRecord {
    /// Where the row's keys and values go in each pool, in tokens from the pool's start.
    pub slots: [u32; POOLS],
    pub position: u32,
    /// Where its sequence's page table starts, in entries.
    pub page_table: u32,
    /// The least predictor score, as a logit, at which a neuron runs.
    pub threshold: f32,
    /// Not 0 if a sketch may skip nothing for this row.
    pub ignores_sketch: u32,
    /// The page that holds its sequence's recurrent state.
    pub state: u32,
    /// How many rows of its segment come before it. [`BatchRecord::push`] sets it.
    pub rows_before: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SegmentRecord {
    first_row: u32,
    end_row: u32,
    padding: [u32; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct BatchRecord {
    /// How many of the `rows` are in use.
    tokens: u32,
    segment_count: u32,
    padding: [u32; 2],
    segments: [SegmentRecord; MAX_SEGMENTS],
    rows: [RowRecord; MAX_CHUNK],
}

const _: () = assert!(size_of::<BatchRecord>() == BATCH_BYTES);

impl BatchRecord {
    /// One segment of so many `tokens`, from `position` on.
    pub(crate) fn new(position: usize, tokens: usize) -> Self {
        let mut record = Self::zeroed();
        record.push((position as u32..).take(tokens).map(|position| RowRecord { position, ..RowRecord::default() }));
        record
    }

    pub(crate) fn clear(&mut self) {
        (self.tokens, self.segment_count) = (0, 0);
    }

    /// Appends a segment.
    pub(crate) fn push(&mut self, rows: impl IntoIterator<Item = RowRecord>) {
        let first_row = self.tokens;
        for row in rows {
            self.rows[self.tokens as usize] = RowRecord { rows_before: self.tokens - first_row, ..row };
            self.tokens += 1;
        }
        self.segments[self.segment_count as usize] = SegmentRecord { first_row, end_row: self.tokens, padding: [0; 2] };
        self.segment_count += 1;
    }

    /// How many of its first bytes a pass of so many `tokens` reads.
    pub(crate) fn bytes_for(tokens: usize) -> usize {
        std::mem::offset_of!(Self, rows) + tokens * size_of::<RowRecord>()
    }
}
