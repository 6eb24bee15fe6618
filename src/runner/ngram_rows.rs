//! Reads each token's rows of the n-gram table from disk. They depend on the text alone, so a prompt's are fetched ahead.

use std::sync::{Mutex, OnceLock, PoisonError};

use super::batch::{Batch, Segment};
use crate::Result;
use crate::cpu::Pool;
use crate::model::NgramTable;
use crate::plan::{MAX_CHUNK, MAX_SEGMENTS};

/// The rows that a thread asks the system for at a time.
const PREFETCHED_TOGETHER: usize = 16;

pub(super) struct NgramRows {
    table: NgramTable,
    /// `[token][head]` of the rows that a batch reads, and then those that the next chunks of its prompts will.
    wanted: Vec<usize>,
    /// `[token][pitch]`
    values: Vec<f32>,
}

impl NgramRows {
    pub(super) fn new(table: NgramTable) -> Self {
        let tokens = MAX_CHUNK + MAX_SEGMENTS;
        let wanted = Vec::with_capacity(2 * tokens * table.spec.heads());
        Self { wanted, values: vec![0.0; tokens * table.spec.pitch()], table }
    }

    /// Returns `[token][pitch]`. The disk goes on to fetch the rows of each prompt's next chunk while the batch runs.
    pub(super) fn read(&mut self, batch: Batch, pool: &Pool) -> Result<&[f32]> {
        self.list_wanted(batch);
        let Self { table, wanted, values } = self;
        // Asking for every row before any is awaited keeps the disk's queue full.
        pool.for_each_chunk(wanted.len(), PREFETCHED_TOGETHER, |some| {
            for &row in &wanted[some] {
                table.prefetch(row);
            }
        });

        let (spec, failure) = (table.spec, OnceLock::new());
        let values = &mut values[..batch.rows.len() * spec.pitch()];
        {
            let tokens = Mutex::new(values.chunks_mut(spec.pitch()).zip(wanted.chunks(spec.heads())));
            let next_token = || tokens.lock().unwrap_or_else(PoisonError::into_inner).next();
            pool.for_each_chunk(batch.rows.len(), 1, |_| {
                let (out, rows) = next_token().expect("there is a task for each token");
                let mut heads = rows.iter().zip(out.chunks_mut(spec.row_width));
                if let Err(error) = heads.try_for_each(|(&row, out)| table.read(row, out)) {
                    failure.get_or_init(|| error);
                }
            });
        }
        failure.into_inner().map_or(Ok(values), Err)
    }

    fn list_wanted(&mut self, Batch { rows, segments, .. }: Batch) {
        self.wanted.clear();
        for Segment { rows: own, position: first, text, .. } in segments {
            let token_at = |position: usize| match position.checked_sub(*first) {
                Some(within) => rows[own.start + within].token,
                None => text[position].id,
            };
            for position in *first..first + own.len() {
                self.table.push_rows(position, token_at, &mut self.wanted);
            }
        }
        for Segment { rows, position, text, .. } in segments {
            for upcoming in (position + rows.len()..text.len()).take(rows.len()) {
                self.table.push_rows(upcoming, |position| text[position].id, &mut self.wanted);
            }
        }
    }
}
