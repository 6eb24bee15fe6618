//! The JSON files of a Hugging Face folder.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::map;
use crate::{Error, Result};

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&map::open(path)?).map_err(|error| Error::invalid_model(path, error.to_string()))
}
