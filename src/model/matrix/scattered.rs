//! Matrices whose file does not hold a row in one piece. Their rows are put together as a GGUF would hold them.

use std::sync::Arc;

use super::{Matrix, RowPick};
use crate::Result;
use crate::format::block::{self, Format, GROUP};
use crate::format::file::{Gatherer, ModelFile, Wanted};
use crate::format::tensor::Tensor;

/// The bytes of a block's codes in MXFP4.
const CODE_BYTES: usize = GROUP / 2;

#[derive(Clone)]
pub(super) enum Scattered {
    /// The file's rows, which are in this format, are the matrix's columns.
    Transposed(Format),
    /// The file has MXFP4's codes with neighbours in one byte. A byte for each block's scale lies in another tensor.
    Mxfp4 { scales_file: Arc<ModelFile>, scales_offset: usize },
}

impl Matrix {
    /// The transpose of `count` neighbouring rows of a whole tensor. A quantised tensor becomes f16.
    pub(in crate::model) fn transposed(&self, first: usize, count: usize) -> Self {
        let stored = if self.stored.is_quantised() { Format::F16 } else { self.stored };
        Self {
            rows: self.columns,
            columns: count,
            format: stored,
            stored,
            offset: self.offset + first * self.stride,
            picked: RowPick::ALL,
            scattered: Some(Scattered::Transposed(self.stored)),
            ..self.clone()
        }
    }

    /// A whole tensor in MXFP4, from the tensors of its codes and of its scales.
    pub(in crate::model) fn mxfp4(codes: Tensor, scales: Tensor, rows: usize, columns: usize) -> Self {
        Self {
            stride: columns / GROUP * CODE_BYTES,
            scattered: Some(Scattered::Mxfp4 { scales_file: scales.file, scales_offset: scales.offset }),
            ..Self::new(codes.file, codes.offset, Format::MXFP4, rows, columns)
        }
    }

    /// Whether rows can be read only whole, through [`Self::for_rows`].
    pub(crate) fn is_scattered(&self) -> bool {
        self.scattered.is_some()
    }

    /// The stored bytes of some rows, end to end.
    pub(super) fn assemble(&self, scattered: &Scattered, rows: impl IntoIterator<Item = usize>) -> Result<Vec<u8>> {
        let rows: Vec<_> = rows.into_iter().map(|row| self.picked.stored_row(row)).collect();
        let mut out = vec![0; rows.len() * self.stored_row_bytes()];
        match scattered {
            Scattered::Transposed(format) => self.gather_columns(*format, &rows, &mut out)?,
            Scattered::Mxfp4 { scales_file, scales_offset } => {
                self.gather_codes(&rows, &mut out)?;
                self.gather_scales(scales_file, *scales_offset, &rows, &mut out)?;
            }
        }
        Ok(out)
    }

    /// `rows` are columns of the file's tensor.
    fn gather_columns(&self, format: Format, rows: &[usize], out: &mut [u8]) -> Result<()> {
        let (Some(lowest), Some(highest)) = (rows.iter().min(), rows.iter().max()) else { return Ok(()) };
        let first = lowest - lowest % format.block_weights();
        let end = (highest + 1).next_multiple_of(format.block_weights());
        let wanted = (0..self.columns).map(|column| {
            let start = self.offset + column * self.stride;
            let bytes = start + format.file_bytes(first)..start + format.file_bytes(end);
            Wanted { file: &self.file, bytes, tag: column }
        });
        let (mut line, mut values) = (vec![0.0; end - first], vec![0.0; rows.len() * self.columns]);
        Gatherer::default().gather(wanted.collect(), |&column, bytes| {
            block::dequantise(format, bytes, &mut line);
            for (values, row) in values.chunks_mut(self.columns).zip(rows) {
                values[column] = line[row - first];
            }
        })?;
        block::quantise(self.stored, &values, out);
        Ok(())
    }

    /// A GGUF's block has its scale first, and then bytes that each pair a code of its first half with one of its second.
    fn gather_codes(&self, rows: &[usize], out: &mut [u8]) -> Result<()> {
        let wanted = pieces(&self.file, self.offset, self.stride, rows);
        Gatherer::default().gather(wanted, |&index, bytes| {
            let blocks = out[index * self.stored_row_bytes()..].chunks_mut(1 + CODE_BYTES);
            for (block, codes) in blocks.zip(bytes.as_chunks::<CODE_BYTES>().0) {
                let (low, high) = codes.split_at(CODE_BYTES / 2);
                for ((pair, low), high) in block[1..].as_chunks_mut().0.iter_mut().zip(low).zip(high) {
                    *pair = [low & 0x0f | high << 4, low >> 4 | high & 0xf0];
                }
            }
        })
    }

    fn gather_scales(&self, file: &Arc<ModelFile>, offset: usize, rows: &[usize], out: &mut [u8]) -> Result<()> {
        Gatherer::default().gather(pieces(file, offset, self.columns / GROUP, rows), |&index, scales| {
            for (block, &scale) in out[index * self.stored_row_bytes()..].chunks_mut(1 + CODE_BYTES).zip(scales) {
                block[0] = scale;
            }
        })
    }
}

/// Where some `rows` of a tensor lie, each tagged with its index among them.
fn pieces<'a>(file: &'a Arc<ModelFile>, offset: usize, row_bytes: usize, rows: &[usize]) -> Vec<Wanted<'a, usize>> {
    let piece = |(index, row): (usize, &usize)| {
        let start = offset + row * row_bytes;
        Wanted { file, bytes: start..start + row_bytes, tag: index }
    };
    rows.iter().enumerate().map(piece).collect()
}
