//! GGUF files, and PowerInfer's variant of them.

mod cursor;
mod metadata;
pub(crate) mod split;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod writer;

use std::path::Path;
use std::sync::Arc;

use self::cursor::Cursor;
pub(crate) use self::metadata::{Metadata, Value};
pub(crate) use self::writer::{Element, Keys, Slot, Writer};
use super::block::Format;
use super::file::{ModelFile, ReadRange};
use super::ollama;
use super::tensor::{Tensor, Tensors};
use crate::{Error, Result};

const MAGIC: [u8; 4] = *b"GGUF";
const POWERINFER_MAGIC: [u8; 4] = *b"PWRI";
const DEFAULT_ALIGNMENT: u64 = 32;

/// Why the tensors of a file with Q2_0 may not fit. Prism's files give that number to a shorter type.
const OTHER_Q2_0: &str = "its tensors do not fit in it. Either it is Prism's Q2_0 with groups of 128, which is not \
                          supported, so use the Q2_g64 file; or it is truncated or damaged, so download it again";
const MAX_DIMENSIONS: u32 = 4;
/// The bytes of memory that a key or a tensor takes, beside its name and its value.
const ENTRY_COST: u64 = 512;

#[derive(Clone, Debug)]
pub(crate) struct Gguf {
    pub metadata: Metadata,
    /// Whether the magic is PowerInfer's, which is all that marks its models as ReLU.
    pub powerinfer: bool,
    pub tensors: Tensors,
}

impl Gguf {
    /// Reads and checks the header. A tensor of an unsupported type is listed, not refused.
    /// Of a split model this reads only the first part, which is enough for the tokenizer.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::read(path)?.into_first_part()
    }

    pub(super) fn into_first_part(self) -> Result<Self> {
        if let Some(1..) = self.metadata.integer("split.no")? {
            let reason = "this is a later part of a split model: name the first";
            return Err(Error::invalid_model(self.metadata.path(), reason));
        }
        self.with_source_restored()
    }

    fn read(path: &Path) -> Result<Self> {
        let file = ModelFile::open(path)?;
        Self::read_header(path, &file, &|range| file.read(range))
    }

    /// `read` gives the header's bytes, and the tensors lie in `file`.
    pub(super) fn read_header(path: &Path, file: &Arc<ModelFile>, read: ReadRange) -> Result<Self> {
        let mut cursor = Cursor::new(path, file.len(), read);
        let powerinfer = read_magic_and_version(path, &mut cursor)?;
        // The least that an entry takes: an empty name, and its fixed fields.
        let tensor_count = cursor.count(24, ENTRY_COST)?;
        let key_count = cursor.count(13, ENTRY_COST)?;
        let metadata = Metadata::read(path, &mut cursor, key_count)?;
        let entries = (0..tensor_count).map(|_| Entry::read(&mut cursor)).collect::<Result<Vec<_>>>()?;

        let alignment = metadata.integer("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(cursor.damaged(format_args!("general.alignment is {alignment}, not a power of two")));
        }
        let data_start = (cursor.position() as u64).next_multiple_of(alignment);
        let has_q2_0 = entries.iter().any(|entry| entry.type_id == Format::Q2_0.gguf_id());
        let misfit = |error| if has_q2_0 { Error::invalid_model(path, OTHER_Q2_0) } else { error };
        let mut tensors = Tensors::new();
        for entry in entries {
            if !entry.offset.is_multiple_of(alignment) {
                return Err(cursor.damaged(format_args!("tensor {:?} is not aligned", entry.name)));
            }
            if tensors.contains_key(&entry.name) {
                return Err(cursor.damaged(format_args!("tensor {:?} appears twice", entry.name)));
            }
            let tensor = entry.locate(file, data_start).map_err(|reason| misfit(Error::invalid_model(path, reason)))?;
            tensors.insert(entry.name, tensor);
        }
        if let Some([first, second]) = find_overlap(&tensors) {
            return Err(misfit(cursor.damaged(format_args!("tensor {first:?} runs into tensor {second:?}"))));
        }
        Ok(Self { metadata, powerinfer, tensors })
    }
}

/// A wrong offset or type that stays inside the file would otherwise be read as weights.
fn find_overlap(tensors: &Tensors) -> Option<[&String; 2]> {
    let mut extents: Vec<_> = (tensors.iter())
        .filter(|(_, tensor)| !tensor.shape.contains(&0))
        .filter_map(|(name, tensor)| {
            Some((tensor.offset, tensor.format.as_ref().ok()?.file_bytes(tensor.shape.iter().product()), name))
        })
        .collect();
    extents.sort_unstable();
    extents.array_windows().find(|[(start, bytes, _), (next, ..)]| start + bytes > *next).map(|[a, b]| [a.2, b.2])
}

/// Returns whether the file is PowerInfer's.
fn read_magic_and_version(path: &Path, cursor: &mut Cursor) -> Result<bool> {
    let unsupported = |what: &str| {
        Error::Unsupported(format!("{}: {what} is not supported: use a GGUF file of version 2 or 3", path.display()))
    };
    let magic = cursor.bytes()?;
    match &magic {
        &MAGIC | &POWERINFER_MAGIC => {}
        b"lmgg" | b"fmgg" | b"tjgg" => return Err(unsupported("the old GGML format")),
        _ if ollama::is_blob(path) => {
            return Err(Error::invalid_model(path, format!("this blob is not a model: {}", ollama::FIND_THE_MODEL)));
        }
        _ => {
            let reason = "this is not a GGUF file: give a GGUF file, or a folder with config.json and safetensors";
            return Err(Error::invalid_model(path, reason));
        }
    }
    match cursor.u32()? {
        2 | 3 => Ok(magic == POWERINFER_MAGIC),
        version if matches!(version.swap_bytes(), 2 | 3) => Err(unsupported("big-endian byte order")),
        version => Err(unsupported(&format!("GGUF version {version}"))),
    }
}

/// A tensor as the header lists it.
struct Entry {
    name: String,
    /// Outermost first; the file has the length of a row first.
    shape: Vec<usize>,
    type_id: u32,
    /// The tensor's offset in bytes, from the start of the file's data.
    offset: u64,
}

impl Entry {
    fn read(cursor: &mut Cursor) -> Result<Self> {
        let name = cursor.name()?;
        let dimensions = cursor.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(cursor.damaged(format_args!("tensor {name:?} has {dimensions} dimensions")));
        }
        let mut shape = vec![0; dimensions as usize];
        for size in shape.iter_mut().rev() {
            *size = usize::try_from(cursor.u64()?).unwrap_or(usize::MAX);
        }
        Ok(Self { name, shape, type_id: cursor.u32()?, offset: cursor.u64()? })
    }

    fn locate(&self, file: &Arc<ModelFile>, data_start: u64) -> Result<Tensor, String> {
        let name = &self.name;
        let format = Format::ALL.into_iter().find(|format| format.gguf_id() == self.type_id);
        let mut bytes = 0;
        if let Some(format) = format {
            let columns = self.shape.last().copied().unwrap_or(1);
            if !columns.is_multiple_of(format.block_weights()) {
                return Err(format!("tensor {name:?} has rows of {columns}, which are not whole {format} blocks"));
            }
            let weights = self.shape.iter().fold(1, |product: u64, size| product.saturating_mul(*size as u64));
            bytes = (weights / format.block_weights() as u64).saturating_mul(format.block_bytes() as u64);
        }
        let start = data_start.saturating_add(self.offset);
        let end = start.saturating_add(bytes);
        if end > file.len() as u64 {
            return Err(format!(
                "tensor {name:?} ends at byte {end} of {}; the file is truncated or damaged, so download it again",
                file.len()
            ));
        }
        let format = format.ok_or_else(|| type_name(self.type_id));
        Ok(Tensor { shape: self.shape.clone(), format, file: file.clone(), offset: start as usize, row_stride: None })
    }
}

/// The name of a tensor type that is not a [`Format`].
fn type_name(id: u32) -> String {
    let name = match id {
        9 => "Q8_1",
        15 => "Q8_K",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        34 => "TQ1_0",
        35 => "TQ2_0",
        _ => return format!("number {id}"),
    };
    name.into()
}
