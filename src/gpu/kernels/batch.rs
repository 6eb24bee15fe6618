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
    /// The words of its [`TreeMask`](crate::cpu::TreeMask), the lowest first.
    pub mask: [u32; 4],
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
    output_count: u32,
    /// Not 0 if recurrent states must stay as they are.
    is_tentative: u32,
    /// The rows whose logits are wanted.
    outputs: [u32; MAX_SEGMENTS],
    segments: [SegmentRecord; MAX_SEGMENTS],
    rows: [RowRecord; MAX_CHUNK],
}

const _: () = assert!(size_of::<BatchRecord>() == BATCH_BYTES);

impl BatchRecord {
    /// One segment of so many `tokens`, from `position` on, whose last row is the output.
    pub(crate) fn new(position: usize, tokens: usize) -> Self {
        let mut record = Self::zeroed();
        record.push((position as u32..).take(tokens).map(|position| RowRecord { position, ..RowRecord::default() }));
        record.set_outputs(tokens.checked_sub(1));
        record
    }

    pub(crate) fn clear(&mut self) {
        (self.tokens, self.segment_count, self.output_count, self.is_tentative) = (0, 0, 0, 0);
    }

    pub(crate) fn set_tentative(&mut self, is_tentative: bool) {
        self.is_tentative = is_tentative.into();
    }

    pub(crate) fn set_outputs(&mut self, rows: impl IntoIterator<Item = usize>) {
        self.output_count = 0;
        for row in rows {
            self.outputs[self.output_count as usize] = row as u32;
            self.output_count += 1;
        }
    }

    /// Ends each segment with its output. There must be one for each.
    pub(crate) fn end_segments_at_outputs(&mut self) {
        for (segment, output) in self.segments.iter_mut().zip(self.outputs).take(self.segment_count as usize) {
            segment.end_row = output + 1;
        }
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
