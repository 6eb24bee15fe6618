//! Nearly all of a GGUF header is its vocabulary, and a repository's quants have the same one. It is fetched once.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::Result;
use crate::format::file::ModelFile;
use crate::format::gguf::Gguf;

/// The vocabulary's arrays, which writers put in different orders.
const VOCABULARY_KEYS: [&str; 4] =
    ["tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type", "tokenizer.ggml.merges"];
/// The end of the keys of the special tokens, which follow the vocabulary's arrays.
const KEY_AFTER_VOCABULARY: &[u8] = b"_token_id";
/// By how much the keys before the vocabulary, and all that follows it, may be longer in another quant.
const MARGIN_BYTES: usize = 64 << 10;
/// The bytes at each end of the vocabulary that must be the same in another quant.
const COMPARED_BYTES: usize = 4 << 10;

pub(super) struct SharedHeader {
    vocabulary: Vec<u8>,
    /// The header's length after the vocabulary.
    rest_bytes: usize,
}

fn vocabulary_start(header: &[u8]) -> Option<usize> {
    (0..header.len()).find(|&start| VOCABULARY_KEYS.iter().any(|key| header[start..].starts_with(key.as_bytes())))
}

impl SharedHeader {
    /// `bytes` start with the header of `gguf`. `None` if its vocabulary is too short to matter.
    pub(super) fn new(bytes: Vec<u8>, gguf: &Gguf) -> Option<Self> {
        let length = gguf.tensors.values().map(|tensor| tensor.offset).fold(bytes.len(), usize::min);
        let start = vocabulary_start(&bytes[..length])?;
        let end = start
            + bytes[start..length].windows(KEY_AFTER_VOCABULARY.len()).rposition(|it| it == KEY_AFTER_VOCABULARY)?;
        // Quants differ in their special tokens, so the shared part stops well before the last of those keys.
        let end = end.saturating_sub(MARGIN_BYTES / 2);
        (end > start + MARGIN_BYTES).then(|| Self { vocabulary: bytes[start..end].to_vec(), rest_bytes: length - end })
    }

    /// Reads another quant's header, and fetches only what lies around its vocabulary. `None` if that is another one.
    pub(super) fn read_sibling(
        &self,
        label: &Path,
        file: &Arc<ModelFile>,
        fetch: &dyn Fn(Range<usize>) -> Result<Vec<u8>>,
    ) -> Result<Option<Gguf>> {
        let mut header = fetch(0..MARGIN_BYTES.min(file.len()))?;
        let Some(start) = vocabulary_start(&header) else { return Ok(None) };
        let end = start + self.vocabulary.len();
        if end > file.len() || !self.vocabulary.starts_with(&header[start..]) {
            return Ok(None);
        }
        let rest = fetch(end - COMPARED_BYTES..(end + self.rest_bytes + MARGIN_BYTES).min(file.len()))?;
        if !self.vocabulary.ends_with(&rest[..COMPARED_BYTES]) {
            return Ok(None);
        }
        header.splice(start.., self.vocabulary.iter().chain(&rest[COMPARED_BYTES..]).copied());
        // The reader looks ahead, into the weights. A header that really went on there would fail on the zeros.
        let read = |range: Range<usize>| Ok(range.map(|at| header.get(at).copied().unwrap_or(0)).collect());
        Ok(Gguf::read_header(label, file, &read).ok())
    }
}
