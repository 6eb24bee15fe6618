//! How a batch reaches the GPU, in one mapped buffer.

use bytemuck::{bytes_of, cast_slice};

use super::buffers::Buffers;
use super::recorder::{Needs, Recorder};
use crate::Result;
use crate::gpu::kernels::{BatchRecord, RowRecord};
use crate::gpu::{Amount, Command, Gpu};
use crate::lanes::stage;
use crate::model::Config;
use crate::plan::{BATCH_BYTES, BufferId, InputSlot, PAGE_TOKENS, SHORT_CHUNK, Workspace};
use crate::runner::backend::{Pass, Work};
use crate::runner::mtp_rows;

/// The fewest bytes that several threads copy. One thread alone cannot fill the bus.
const LEAST_SHARED_BYTES: usize = 1 << 20;

/// What the upload buffer holds, in this order. A pool that no layer uses has no page table, few models have rows of a table, and only
/// an MTP head has the last.
const UPLOADS: [BufferId; 7] = [
    BufferId::Batch,
    BufferId::PageTable(0),
    BufferId::PageTable(1),
    BufferId::Rotations,
    BufferId::TableRows,
    BufferId::Residual,
    BufferId::MtpInput,
];

/// Whether a pass that does this `work` is given that buffer anew.
fn is_uploaded(buffer: BufferId, work: Work) -> bool {
    match work {
        Work::Forward => true,
        Work::HeadOfGiven => matches!(buffer, BufferId::Batch | BufferId::Residual),
        Work::Head | Work::Commit => buffer == BufferId::Batch,
    }
}

pub(super) fn declare_activations(needs: &mut Needs, config: &Config) {
    if needs.chunk > SHORT_CHUNK {
        needs.workspace.need(BufferId::Batch, BATCH_BYTES);
    }
    needs.floats(BufferId::Rotations, 2 * config.rotation_pairs());
    if config.table_pitch() > 0 {
        needs.floats(BufferId::TableRows, config.table_pitch());
    }
    needs.floats(BufferId::Residual, config.hidden_size);
    needs.floats(BufferId::BatchUpload, 2 * config.rotation_pairs() + config.table_pitch() + config.hidden_size);
    needs.input(InputSlot::Stream, 1, config.hidden_size);
}

pub(super) fn declare(workspace: &mut Workspace) {
    workspace.need(BufferId::Batch, BatchRecord::bytes_for(SHORT_CHUNK));
    workspace.need_copies_of(BufferId::BatchUpload, &UPLOADS);
}

impl Recorder<'_> {
    pub(super) fn record_upload(&mut self, work: Work) {
        let (upload, mut offset) = (self.buffers.get(BufferId::BatchUpload), 0);
        for buffer in UPLOADS {
            let Some(to) = self.buffers.find(buffer) else { continue };
            let (bytes, amount) = match buffer {
                BufferId::Batch => (BatchRecord::bytes_for(self.rows()), Amount::Whole),
                BufferId::PageTable(_) => (to.bytes, Amount::PerSegment(4 * self.plan.cache.table_length())),
                BufferId::Rotations => (to.bytes, Amount::PerToken(8 * self.config.rotation_pairs())),
                BufferId::TableRows => (to.bytes, Amount::PerToken(4 * self.config.table_pitch())),
                BufferId::MtpInput => (to.bytes, Amount::PerToken(4 * mtp_rows::row_pitch(self.config))),
                _ if work == Work::HeadOfGiven => (to.bytes, Amount::PerOutput(4 * self.config.hidden_size)),
                _ => (to.bytes, Amount::PerToken(4 * self.config.hidden_size)),
            };
            let from = upload.slice(offset, bytes);
            offset += to.bytes;
            if is_uploaded(buffer, work) {
                self.graph.push(Command::Copy { from, to, amount });
            }
        }
        self.graph.uses(BufferId::BatchUpload);
    }
}

/// Fills the upload buffer. `record` is scratch.
pub(super) fn upload(gpu: &Gpu, buffers: &Buffers, pass: &Pass, record: &mut BatchRecord) -> Result<()> {
    let table_length = pass.plan.cache.table_length();
    record.clear();
    for (index, segment) in pass.segments.iter().enumerate() {
        record.push((segment.position..).zip(&pass.rows[segment.rows.clone()]).map(|(position, row)| RowRecord {
            slots: segment.page_tables.map(|table| slot(table, position)),
            position: position as u32,
            page_table: (index * table_length) as u32,
            threshold: row.threshold,
            ignores_sketch: u32::from(!row.is_sketched),
            state: segment.state.unwrap_or(0),
            mask: row.mask.words(),
            ..RowRecord::default()
        }));
    }
    record.set_outputs(pass.output_rows.iter().map(|output| output.row));
    record.set_tentative(pass.is_tentative && pass.work != Work::Commit);
    if pass.work == Work::Commit {
        record.end_segments_at_outputs();
    }
    buffers.mapped_buffer(BufferId::BatchUpload).write(gpu, |mut out| {
        let mut offset = 0;
        for buffer in UPLOADS {
            let Some(binding) = buffers.find(buffer) else { continue };
            let mut put = |at: usize, bytes: &[u8]| {
                let mut part = out.slice(offset + at..offset + at + bytes.len());
                if bytes.len() < LEAST_SHARED_BYTES {
                    part.copy_from_slice(bytes);
                } else {
                    stage(pass.pool, part, bytes, &mut || ());
                }
            };
            match buffer {
                _ if !is_uploaded(buffer, pass.work) => {}
                BufferId::Batch => put(0, &bytes_of(record)[..BatchRecord::bytes_for(pass.rows.len())]),
                BufferId::PageTable(pool) => {
                    for (index, segment) in pass.segments.iter().enumerate() {
                        put(4 * index * table_length, cast_slice(segment.page_tables[pool]));
                    }
                }
                BufferId::Rotations => put(0, cast_slice(pass.rotations)),
                BufferId::TableRows => put(0, cast_slice(pass.table_rows)),
                BufferId::MtpInput => put(0, cast_slice(pass.mtp_input)),
                _ => put(0, cast_slice(pass.residual)),
            }
            offset += binding.bytes;
        }
    })
}

/// Where a position's keys and values go, in tokens from the start of a pool. A pool that no layer uses has no pages.
fn slot(table: &[u32], position: usize) -> u32 {
    table.get(position / PAGE_TOKENS).map_or(0, |page| page * PAGE_TOKENS as u32 + (position % PAGE_TOKENS) as u32)
}
