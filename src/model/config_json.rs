//! The keys of a Hugging Face config.json. Their defaults are those of transformers.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::checks::{self, unsupported};
use crate::{Error, Result};

/// The values of `layer_types` that run.
pub(super) const FULL_LAYER: &str = "full_attention";
pub(super) const SLIDING_LAYER: &str = "sliding_attention";
pub(super) const LINEAR_LAYER: &str = "linear_attention";
/// What transformers calls a layer of full attention when it saves a model whose attention is sparse.
pub(super) const INDEXED_LAYER: &str = "indexed_attention";

/// An object in config.json.
pub(super) struct ConfigJson<'a> {
    pub path: &'a Path,
    pub values: Map<String, Value>,
}

impl ConfigJson<'_> {
    pub(super) fn layers(&self) -> Result<usize> {
        checks::layers(self.path, self.size("num_hidden_layers", None)?)
    }

    pub(super) fn heads(&self) -> Result<usize> {
        self.size("num_attention_heads", None)
    }

    /// Refuses a model whose switch is not at the one value that is `computed`. `what` names the other value's effect.
    pub(super) fn require_switch(&self, key: &str, computed: bool, what: &str) -> Result<()> {
        if self.required(key, Some(computed))? == computed {
            return Ok(());
        }
        Err(unsupported(self.path, format_args!("{what} ({key} is {})", !computed)))
    }

    /// `null` counts as absent.
    pub(super) fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.values.get(key).cloned().unwrap_or_default())
            .map_err(|error| Error::invalid_model(self.path, format!("key {key:?}: {error}")))
    }

    pub(super) fn required<T: DeserializeOwned>(&self, key: &str, default: Option<T>) -> Result<T> {
        let missing = || Error::invalid_model(self.path, format!("key {key:?} is missing"));
        self.optional(key)?.or(default).ok_or_else(missing)
    }

    pub(super) fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        checks::size(self.path, key, self.required(key, default)? as u64)
    }

    /// A count that may be zero, as a missing one is.
    pub(super) fn count(&self, key: &str) -> Result<usize> {
        if self.required(key, Some(0_usize))? == 0 { Ok(0) } else { self.size(key, None) }
    }

    /// A positive factor, which is 1 if it is missing.
    pub(super) fn factor(&self, key: &str) -> Result<f32> {
        self.positive(key, Some(1.0)).map(|factor| factor as f32)
    }

    /// A list that has an entry for each of so many `layers`.
    pub(super) fn for_each_layer<T: DeserializeOwned>(&self, key: &str, layers: usize) -> Result<Option<Vec<T>>> {
        match self.optional::<Vec<T>>(key)? {
            Some(entries) if entries.len() != layers => {
                Err(Error::invalid_model(self.path, format!("{key} does not have one entry for each layer")))
            }
            entries => Ok(entries),
        }
    }

    pub(super) fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        checks::positive(self.path, key, self.required(key, default)?)
    }
}
