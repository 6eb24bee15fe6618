//! The file of a saved session. docs/library.md describes it.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::replacement::Replacement;
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"EMBERSES";
const VERSION: u32 = 1;
/// Enough for the tokens of the longest context, and for a page of any model.
const MOST_BLOCK_BYTES: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    /// The model's fingerprint.
    pub model: u32,
    pub tokens: Vec<u32>,
    /// The indices of the tokens for which a sketch skipped neurons.
    pub sketched: Vec<usize>,
    /// All that the pages' bytes depend on, beside the model and the tokens.
    pub cache: String,
    /// The file has the pages before this one. In each pool they start at its entry of `first_pages`.
    pub end_page: usize,
    pub first_pages: Vec<usize>,
}

pub(crate) struct Writer {
    file: Replacement,
    path: PathBuf,
}

impl Writer {
    /// Nothing is at `path` until `finish`.
    pub(crate) fn create(path: &Path, header: &Header) -> Result<Self> {
        let mut file = Replacement::create(path).map_err(|error| Error::io(path, error))?;
        file.append(&[&MAGIC[..], &VERSION.to_le_bytes()].concat()).map_err(|error| Error::io(path, error))?;
        let mut writer = Self { file, path: path.into() };
        writer.block(&serde_json::to_vec(header).expect("a header is numbers and text"))?;
        Ok(writer)
    }

    pub(crate) fn block(&mut self, bytes: &[u8]) -> Result<()> {
        let parts = [&(bytes.len() as u64).to_le_bytes()[..], &crc32fast::hash(bytes).to_le_bytes(), bytes];
        parts.iter().try_for_each(|part| self.file.append(part)).map_err(|error| Error::io(&self.path, error))
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.file.finish().map_err(|error| Error::io(&self.path, error))
    }
}

pub(crate) struct Reader {
    file: BufReader<File>,
    path: PathBuf,
}

impl Reader {
    pub(crate) fn open(path: &Path) -> Result<(Self, Header)> {
        let file = File::open(path).map_err(|error| Error::io(path, error))?;
        let mut reader = Self { file: BufReader::new(file), path: path.into() };
        if reader.array().ok().as_ref() != Some(MAGIC) {
            return Err(reader.refusal("this is not a saved session"));
        }
        let version = u32::from_le_bytes(reader.array()?);
        if version != VERSION {
            return Err(reader.refusal(&format!("this session has version {version}: open it with a newer Emberline")));
        }
        let mut json = Vec::new();
        reader.block(&mut json)?;
        let header = serde_json::from_slice(&json).map_err(|_| reader.damaged())?;
        Ok((reader, header))
    }

    /// Replaces `bytes` with the next block.
    pub(crate) fn block(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        let (length, checksum) = (u64::from_le_bytes(self.array()?), u32::from_le_bytes(self.array()?));
        if length > MOST_BLOCK_BYTES {
            return Err(self.damaged());
        }
        bytes.clear();
        (&mut self.file).take(length).read_to_end(bytes).map_err(|error| Error::io(&self.path, error))?;
        if bytes.len() as u64 == length && crc32fast::hash(bytes) == checksum { Ok(()) } else { Err(self.damaged()) }
    }

    fn array<const LENGTH: usize>(&mut self) -> Result<[u8; LENGTH]> {
        let mut bytes = [0; LENGTH];
        match self.file.read_exact(&mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(self.damaged()),
            Err(error) => Err(Error::io(&self.path, error)),
        }
    }

    pub(crate) fn damaged(&self) -> Error {
        self.refusal("this saved session is damaged or cut short: start a new one")
    }

    pub(crate) fn refusal(&self, reason: &str) -> Error {
        Error::InvalidInput(format!("{}: {reason}", self.path.display()))
    }
}
