//! A matrix that stays in its file until a row is asked for.

mod scattered;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use self::scattered::Scattered;
use crate::format::block::{self, Format, GROUP};
use crate::format::file::{Gatherer, ModelFile, Wanted};
use crate::format::tensor::Tensor;
use crate::{Error, Result};

/// Columns that are quantised at a time, on the stack.
const STEP: usize = 256;

#[derive(Clone)]
pub(crate) struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// The format of packed rows, after any quantising on load.
    pub format: Format,
    file: Arc<ModelFile>,
    offset: usize,
    stored: Format,
    /// Bytes from one row to the next.
    stride: usize,
    picked: RowPick,
    /// How the rows are put together, if the file does not hold each in one piece.
    scattered: Option<Scattered>,
}

/// Which of a tensor's rows make up a matrix, and in what order.
#[derive(Clone, Copy)]
pub(super) struct RowPick {
    pub first: usize,
    /// The rows come in runs of this many, which start `pitch` apart.
    pub run: usize,
    pub pitch: usize,
    pub split_head: Option<SplitHead>,
}

/// A head whose file keeps the members of each RoPE pair apart. Its rows `i` and `i + rotated / 2` become rows `2 i` and
/// `2 i + 1`, and those from `rotated` on stay where they are.
#[derive(Clone, Copy)]
pub(super) struct SplitHead {
    pub size: usize,
    pub rotated: usize,
}

impl RowPick {
    pub(super) const ALL: Self = Self { first: 0, run: usize::MAX, pitch: 0, split_head: None };

    pub(super) fn stored_row(self, row: usize) -> usize {
        let row = self.split_head.map_or(row, |SplitHead { size, rotated }| {
            let within = row % size;
            if within < rotated { row - within + within / 2 + within % 2 * (rotated / 2) } else { row }
        });
        self.first + row / self.run * self.pitch + row % self.run
    }
}

impl Matrix {
    pub(crate) fn new(file: Arc<ModelFile>, offset: usize, stored: Format, rows: usize, columns: usize) -> Self {
        Self {
            rows,
            columns,
            format: stored,
            file,
            offset,
            stored,
            stride: stored.file_bytes(columns),
            picked: RowPick::ALL,
            scattered: None,
        }
    }

    /// For rows that have other data between them.
    pub(super) fn with_stride(self, stride: Option<usize>) -> Self {
        Self { stride: stride.unwrap_or(self.stride), ..self }
    }

    /// The format that the file holds it in.
    pub(crate) fn stored(&self) -> Format {
        self.stored
    }

    /// What a file takes to hold it in its `format`.
    pub(crate) fn file_bytes(&self) -> usize {
        self.rows * self.format.file_bytes(self.columns)
    }

    /// Whether the matrix starts where `tensor` does.
    pub(crate) fn starts(&self, tensor: &Tensor) -> bool {
        Arc::ptr_eq(&self.file, &tensor.file) && self.offset == tensor.offset
    }

    /// A copy of rows in a file's family.
    pub(crate) fn in_memory(format: Format, rows: usize, columns: usize, bytes: &[u8]) -> Result<Self> {
        assert_eq!(bytes.len(), rows * format.file_bytes(columns));
        let refused = |error| Error::OutOfMemory(format!("there is no room in RAM for a matrix: {error}"));
        let mut map = memmap2::MmapMut::map_anon(bytes.len()).map_err(refused)?;
        map.copy_from_slice(bytes);
        Ok(Self::new(ModelFile::in_memory(map), 0, format, rows, columns))
    }

    /// Packs rows as `format`, Q8_0 or Q4_0, if there is one and the file holds floats in rows of whole blocks.
    pub(super) fn quantised(self, format: Option<Format>) -> Self {
        let suits = !self.stored.is_quantised() && self.columns.is_multiple_of(GROUP);
        Self { format: format.filter(|_| suits).unwrap_or(self.format), ..self }
    }

    /// Of a whole tensor.
    pub(super) fn pick(self, picked: RowPick, rows: usize) -> Self {
        Self { picked, rows, ..self }
    }

    /// Its left and right halves, unless the middle of a row lies within a block.
    pub(super) fn halves(&self) -> Option<[Self; 2]> {
        let columns = self.columns / 2;
        let half = |first: usize| Self { columns, offset: self.offset + self.stored.file_bytes(first), ..self.clone() };
        columns.is_multiple_of(self.format.cut_columns()).then(|| [0, columns].map(half))
    }

    /// A whole tensor with its rows end to end.
    pub(super) fn as_one_row(&self) -> Self {
        Self::new(self.file.clone(), self.offset, self.stored, 1, self.rows * self.columns)
    }

    /// Where `columns` of one row lie in the file. They start at a multiple of [`Format::cut_columns`].
    pub(crate) fn wanted<Tag>(&self, row: usize, columns: &Range<usize>, tag: Tag) -> Wanted<'_, Tag> {
        let (file, whole) = self.locate(row);
        if columns.len() == self.columns {
            return Wanted { file, bytes: whole, tag };
        }
        assert!(columns.start.is_multiple_of(self.format.cut_columns()), "a row is cut between blocks");
        assert!(columns.end.is_multiple_of(self.format.block_weights()), "a row is cut between blocks");
        let [start, end] = [columns.start, columns.end].map(|column| whole.start + self.stored.file_bytes(column));
        Wanted { file, bytes: start..end, tag }
    }

    /// Packs whole blocks of a row, as the file has them.
    pub(crate) fn pack(&self, bytes: &[u8], out: &mut [u8]) {
        if self.format == self.stored {
            return block::pack(self.format, bytes, out);
        }
        match self.format {
            Format::Q8_0 => self.quantise_and_pack::<32>(bytes, out),
            Format::Q4_0 => self.quantise_and_pack::<16>(bytes, out),
            other => unreachable!("nothing is quantised to {other} on load"),
        }
    }

    /// Reads one row as floats, from the file's own precision. `stored` is scratch.
    pub(crate) fn fetch_row(&self, row: usize, stored: &mut Vec<u8>, out: &mut [f32]) -> Result<()> {
        if self.is_scattered() {
            return self.for_rows([row], |_, bytes| block::dequantise(self.stored, bytes, out));
        }
        let (file, bytes) = self.locate(row);
        stored.resize(bytes.len(), 0);
        file.read_at(bytes.start, stored).map(|()| block::dequantise(self.stored, stored, out))
    }

    /// Reads a matrix of one row as floats. For a model that is checked before its download, ones stand in.
    pub(super) fn read_vector(&self) -> Result<Vec<f32>> {
        let mut values = vec![1.0; self.columns];
        if self.file.is_present() {
            self.fetch_row(0, &mut Vec::new(), &mut values)?;
        }
        Ok(values)
    }

    /// Gives `take` the index within `rows` and the stored bytes of each of those rows, in the file's order.
    pub(crate) fn for_rows(
        &self,
        rows: impl IntoIterator<Item = usize>,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        if let Some(scattered) = &self.scattered {
            let assembled = self.assemble(scattered, rows)?;
            for (index, bytes) in assembled.chunks(self.stored_row_bytes()).enumerate() {
                take(index, bytes);
            }
            return Ok(());
        }
        let wanted = rows.into_iter().enumerate().map(|(index, row)| self.wanted(row, &(0..self.columns), index));
        Gatherer::default().gather(wanted.collect(), |&index, bytes| take(index, bytes))
    }

    /// Reads the stored bytes of some rows, end to end.
    pub(crate) fn read_rows(
        &self,
        rows: impl IntoIterator<Item = usize, IntoIter: ExactSizeIterator>,
    ) -> Result<Vec<u8>> {
        let (rows, row_bytes) = (rows.into_iter(), self.stored_row_bytes());
        let mut all = vec![0; rows.len() * row_bytes];
        self.for_rows(rows, |index, bytes| all[index * row_bytes..][..row_bytes].copy_from_slice(bytes))?;
        Ok(all)
    }

    pub(crate) fn stored_row_bytes(&self) -> usize {
        self.stored.file_bytes(self.columns)
    }

    /// The file that holds the matrix.
    pub(crate) fn file(&self) -> &Arc<ModelFile> {
        &self.file
    }

    /// The file that holds a row, and where. The matrix must not be [scattered](Self::is_scattered).
    pub(crate) fn locate(&self, row: usize) -> (&Arc<ModelFile>, Range<usize>) {
        assert!(row < self.rows && !self.is_scattered(), "row {row} of {} lies in one piece", self.rows);
        let start = self.offset + self.picked.stored_row(row) * self.stride;
        (&self.file, start..start + self.stored_row_bytes())
    }

    /// A block is an f16 scale and `QUANTS` bytes. Each part goes straight to its plane, so that a
    /// row of any length needs no buffer of its own.
    fn quantise_and_pack<const QUANTS: usize>(&self, floats: &[u8], out: &mut [u8]) {
        let groups = floats.len() / self.stored.file_bytes(GROUP);
        let (quants, rest) = out.split_at_mut(groups * QUANTS);
        let (scales, padding) = rest.split_at_mut(groups * 2);
        padding.fill(0);
        let mut places = quants.as_chunks_mut::<QUANTS>().0.iter_mut().zip(scales.as_chunks_mut::<2>().0);
        let (mut values, mut blocks) = ([0.0; STEP], [0; Format::Q8_0.file_bytes(STEP)]);
        for floats in floats.chunks(self.stored.file_bytes(STEP)) {
            let values = &mut values[..floats.len() / self.stored.block_bytes()];
            let blocks = &mut blocks[..self.format.file_bytes(values.len())];
            block::dequantise(self.stored, floats, values);
            block::quantise(self.format, values, blocks);
            for (block, (quants, scale)) in blocks.chunks_exact(2 + QUANTS).zip(&mut places) {
                scale.copy_from_slice(&block[..2]);
                quants.copy_from_slice(&block[2..]);
            }
        }
    }
}

#[cfg(test)]
impl Matrix {
    pub(crate) fn from_file_bytes(format: Format, rows: usize, columns: usize, bytes: &[u8]) -> Self {
        Self::in_memory(format, rows, columns, bytes).unwrap()
    }

    pub(crate) fn file_row(&self, row: usize) -> Vec<u8> {
        self.read_rows([row]).unwrap()
    }

    pub(crate) fn row(&self, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; self.columns];
        self.fetch_row(row, &mut Vec::new(), &mut values).unwrap();
        values
    }

    pub(crate) fn pack_row(&self, row: usize, columns: Range<usize>, out: &mut [u8]) {
        let Wanted { file, bytes, .. } = self.wanted(row, &columns, ());
        self.pack(&file.read(bytes).unwrap(), out);
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} × {} {}", self.rows, self.columns, self.format)
    }
}
