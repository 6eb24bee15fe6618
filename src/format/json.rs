//! The JSON files of a Hugging Face folder.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::file;
use crate::{Error, Result};

pub(crate) fn read<T: DeserializeOwned>(path: &Path, most_bytes: usize) -> Result<T> {
    parse(path, &file::read_small(path, most_bytes)?)
}

/// As `read`, for a model's settings.
pub(crate) fn read_settings<T: DeserializeOwned>(path: &Path, most_bytes: usize) -> Result<T> {
    let text = without_infinity(&String::from_utf8_lossy(&file::read_small(path, most_bytes)?));
    parse(path, text.as_bytes())
}

/// Python may write `Infinity` among a model's settings. That is no JSON, so the largest float stands in.
pub(crate) fn without_infinity(settings: &str) -> String {
    settings.replace("Infinity", "1e308")
}

fn parse<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    // Editors on Windows may add a byte order mark.
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    serde_json::from_slice(json).map_err(|error| Error::invalid_model(path, error.to_string()))
}
