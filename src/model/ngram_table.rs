//! The embeddings of hashed n-grams. A token reads a few rows of a table that may be larger than RAM, so it stays in its files.

use std::path::Path;

use super::families::Role;
use super::source::TensorSource;
use super::{MAX_NGRAM_ROW, Matrix, NgramSpec};
use crate::format::block;
use crate::{Error, Result};

/// Turns an n-gram into a row for each head.
#[derive(Clone, Debug)]
pub(super) struct NgramHash {
    /// One for each token of the longest n-gram, the latest first.
    multipliers: Vec<i64>,
    /// Each head's first row, and its number of rows.
    heads: Vec<(usize, i64)>,
}

impl NgramHash {
    pub(super) fn new(path: &Path, multipliers: &[i64], offsets: &[i64], sizes: &[i64]) -> Result<Self> {
        let head = |(&offset, &size): (&i64, &i64)| {
            if offset >= 0 && size > 0 && offset.checked_add(size).is_some() {
                Ok((offset as usize, size))
            } else {
                Err(Error::invalid_model(path, format!("a head of the n-gram table has {size} rows from row {offset}")))
            }
        };
        Ok(Self { multipliers: multipliers.into(), heads: offsets.iter().zip(sizes).map(head).collect::<Result<_>>()? })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct NgramTable {
    pub spec: NgramSpec,
    hash: NgramHash,
    /// Runs of neighbouring rows, each with the number of its first.
    shards: Vec<(usize, Matrix)>,
}

impl NgramTable {
    pub(super) fn take(source: &mut TensorSource, spec: NgramSpec, hash: NgramHash) -> Result<Self> {
        let (mut shards, mut rows) = (Vec::new(), 0);
        for matrix in source.take_shards(Role::NgramTable, spec.layer, spec.row_width)? {
            let first_row = rows;
            rows += matrix.rows;
            shards.push((first_row, matrix));
        }
        let needed = hash.heads.iter().map(|&(first, size)| first + size as usize).max().unwrap_or(0);
        if rows < needed {
            let reason = format!("the n-gram table has {rows} rows, but its heads need {needed}");
            return Err(Error::invalid_model(source.path, reason));
        }
        Ok(Self { spec, hash, shards })
    }

    /// What the files take to hold it.
    pub(crate) fn file_bytes(&self) -> usize {
        self.shards.iter().map(|(_, matrix)| matrix.file_bytes()).sum()
    }

    /// Appends the row of each head for the token at `position` of a text, whose tokens `token_at` gives.
    pub(crate) fn push_rows(&self, position: usize, token_at: impl Fn(usize) -> u32, rows: &mut Vec<usize>) {
        let NgramSpec { end_token, heads_per_length, .. } = self.spec;
        let term = |back: usize, token: u32| i64::from(token).wrapping_mul(self.hash.multipliers[back]);
        let (mut hash, mut has_ended) = (term(0, token_at(position)), false);
        for (back, heads) in (1..).zip(self.hash.heads.chunks(heads_per_length)) {
            let token = if has_ended || back > position { end_token } else { token_at(position - back) };
            has_ended = token == end_token;
            hash ^= term(back, token);
            rows.extend(heads.iter().map(|&(first, size)| first + hash.rem_euclid(size) as usize));
        }
    }

    /// Has the system start to fetch a row from disk.
    pub(crate) fn prefetch(&self, row: usize) {
        let (matrix, row) = self.find(row);
        let (file, bytes) = matrix.locate(row);
        file.prefetch(bytes);
    }

    /// Reads a row as floats.
    pub(crate) fn read(&self, row: usize, out: &mut [f32]) -> Result<()> {
        let (matrix, row) = self.find(row);
        let (file, bytes) = matrix.locate(row);
        let stored = &mut [0; MAX_NGRAM_ROW * size_of::<f32>()][..bytes.len()];
        file.read_at(bytes.start, stored).map(|()| block::dequantise(matrix.stored(), stored, out))
    }

    /// The shard that holds a row, and the row's number there.
    fn find(&self, row: usize) -> (&Matrix, usize) {
        let (first_row, matrix) = &self.shards[self.shards.partition_point(|&(first_row, _)| first_row <= row) - 1];
        (matrix, row - first_row)
    }
}
