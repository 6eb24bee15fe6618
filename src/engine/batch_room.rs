//! What a batch can still take.

use crate::model::{IndexerSpec, LayerSpec};
use crate::plan::Pace;
use crate::runner::{BatchLimits, Runner, Sharing};

/// The rows that a GPU's attention for a prompt takes at a time. Fewer cost as much.
const ATTENTION_TILE: usize = 64;

pub(super) struct BatchRoom {
    limits: BatchLimits,
    pace: Pace,
    query_width: usize,
    /// There is one if attention is sparse.
    indexer: Option<IndexerSpec>,
    /// The rows of a chunk that are left free for decoded rows.
    kept_rows: usize,
    taken: Taken,
}

#[derive(Clone, Copy, Default)]
struct Taken {
    segments: usize,
    rows: usize,
    /// The rows of the segments that have more than one.
    chunk_rows: usize,
    /// In the unit of [`Pace::attention_work`].
    attention_work: usize,
}

impl BatchRoom {
    /// An empty batch, for which so many sequences are `decoding`.
    pub(super) fn new(runner: &Runner, decoding: usize) -> Self {
        let (limits, pace) = (runner.limits(), runner.plan().pace);
        let is_counted = limits.sharing == Sharing::WithinChunk;
        Self {
            limits,
            pace,
            query_width: runner.config().most_query_width(),
            indexer: runner.config().layers.iter().find_map(LayerSpec::indexer),
            kept_rows: if is_counted { decoding.min(limits.segments - 1).min(pace.chunk / 2) } else { 0 },
            taken: Taken::default(),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        let is_taken_by_a_chunk = self.limits.sharing == Sharing::Nothing && self.taken.chunk_rows > 0;
        self.taken.segments == self.limits.segments || is_taken_by_a_chunk
    }

    /// The most rows of a segment that starts at `position`. Chunks shrink as the context grows, so that no submission
    /// trips the driver's watchdog.
    pub(super) fn longest_chunk(&self, position: usize) -> usize {
        self.pace.chunk_at(self.attended(position), self.query_width).min(self.pace.chunk - self.kept_rows)
    }

    /// Whether a segment of so many `rows` from `position` on fits. An empty batch takes any chunk.
    pub(super) fn fits(&self, position: usize, rows: usize) -> bool {
        let after = self.with(position, rows);
        if after.segments == 1 || after.chunk_rows == 0 {
            return !self.is_full();
        }
        let counted_rows = match self.limits.sharing {
            Sharing::Nothing => return false,
            Sharing::WithinChunk => after.rows,
            Sharing::BesideChunk => after.chunk_rows,
        };
        !self.is_full() && counted_rows <= self.pace.chunk && after.attention_work <= self.pace.attention_work
    }

    pub(super) fn take(&mut self, position: usize, rows: usize) {
        self.taken = self.with(position, rows);
    }

    /// What a token's attention over so many `positions` costs, in positions of dense attention.
    fn attended(&self, positions: usize) -> usize {
        self.indexer.map_or(positions, |indexer| indexer.as_dense(positions, self.query_width))
    }

    fn with(&self, position: usize, rows: usize) -> Taken {
        let work = rows.next_multiple_of(ATTENTION_TILE) * self.attended(position + rows) * self.query_width;
        Taken {
            segments: self.taken.segments + 1,
            rows: self.taken.rows + rows,
            chunk_rows: self.taken.chunk_rows + if rows > 1 { rows } else { 0 },
            attention_work: self.taken.attention_work + work,
        }
    }
}
