//! Reads the little-endian fields of a GGUF header, never past the end of the file.

use std::path::Path;

use crate::{Error, Result};

/// Far above any real count (vocabularies stay under a million). In a file of many gigabytes the
/// file's size alone would let a damaged count ask for more memory than there is.
const MAX_COUNT: u64 = 1 << 23;

/// Room for a whole `tokenizer.json`, which some files embed.
const MAX_STRING_BYTES: u64 = 1 << 27;

pub(super) struct Cursor<'a> {
    path: &'a Path,
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(path: &'a Path, bytes: &'a [u8]) -> Self {
        Self { path, bytes, position: 0 }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    pub(super) fn damaged(&self, reason: impl std::fmt::Display) -> Error {
        Error::invalid_model(self.path, format!("{reason}; the file is damaged, so download it again"))
    }

    fn truncated(&self) -> Error {
        let reason = format!(
            "the header runs past the end of the file ({} bytes); it is truncated or damaged, so download it again",
            self.bytes.len()
        );
        Error::invalid_model(self.path, reason)
    }

    pub(super) fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = *self.bytes[self.position..].first_chunk().ok_or_else(|| self.truncated())?;
        self.position += N;
        Ok(bytes)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    /// Reads how many items follow, and checks that they fit if each takes `least_bytes`.
    pub(super) fn count(&mut self, least_bytes: u64) -> Result<usize> {
        self.length(least_bytes, MAX_COUNT)
    }

    /// Bytes that are not UTF-8 are replaced: old converters left a few in their vocabularies.
    pub(super) fn string(&mut self) -> Result<String> {
        let length = self.length(1, MAX_STRING_BYTES)?;
        let bytes = &self.bytes[self.position..][..length];
        self.position += length;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }

    fn length(&mut self, item_bytes: u64, limit: u64) -> Result<usize> {
        let length = self.u64()?;
        if length.saturating_mul(item_bytes) > (self.bytes.len() - self.position) as u64 {
            Err(self.truncated())
        } else if length > limit {
            Err(self.damaged(format_args!("the header holds a length of {length}")))
        } else {
            Ok(length as usize)
        }
    }
}
