//! Read-only memory maps of model files.
#![allow(unsafe_code)]

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::{Error, Result};

/// The bytes of a whole file, shared by every tensor that lies in it.
pub(crate) type Map = Arc<Mmap>;

/// Maps a model's file, refusing what a failed download leaves in its place.
pub(crate) fn open(path: &Path) -> Result<Map> {
    // Asked before opening, because opening a named pipe would block.
    if !path.metadata().map_err(|error| Error::io(path, error))?.is_file() {
        return Err(Error::invalid_model(path, "this is not a regular file"));
    }
    if super::ollama::is_unfinished(path) {
        return Err(Error::invalid_model(path, "this download is not finished: run `ollama pull` again"));
    }
    let file = File::open(path).map_err(|error| Error::io(path, error))?;
    // SAFETY: the map is read-only, and stays sound while no other process rewrites or shortens the
    // file. No portable call can forbid that, so it is the condition of reading a model in place.
    let map = unsafe { Mmap::map(&file) }.map_err(|error| Error::io(path, error))?;
    match failed_download(&map) {
        Some(reason) => Err(Error::invalid_model(path, reason)),
        None => Ok(Arc::new(map)),
    }
}

fn failed_download(bytes: &[u8]) -> Option<&'static str> {
    let start = &bytes[..bytes.len().min(256)];
    let start = start.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(start).trim_ascii_start().to_ascii_lowercase();
    if bytes.is_empty() {
        Some("the file is empty: download it again")
    } else if start.starts_with(b"version https://git-lfs") {
        Some("this is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository")
    } else if ["<!doctype html", "<html", "<head", "<?xml"].iter().any(|tag| start.starts_with(tag.as_bytes())) {
        Some("this is a web page, not a model: download the file itself (a /resolve/ link, not a /blob/ link)")
    } else {
        None
    }
}
