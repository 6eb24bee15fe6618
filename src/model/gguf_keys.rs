//! The keys under a GGUF's architecture. Any of them may hold one value, or an array with a value for each layer.

use std::path::Path;

use super::checks::{self, unsupported};
use crate::format::gguf::{Metadata, Value};
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(super) struct Keys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'a str,
    /// The layers that run.
    pub layers: usize,
    /// The layers that follow them and only draft further tokens, which `block_count` includes.
    pub draft_layers: usize,
    /// The layer whose values are read from arrays. With `None`, all layers must agree.
    pub layer: Option<usize>,
}

pub(super) fn required<T>(path: &Path, key: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid_model(path, format!("key {key:?} is missing")))
}

impl<'a> Keys<'a> {
    pub(super) fn new(metadata: &'a Metadata, architecture: &'a str) -> Result<Self> {
        let path = metadata.path();
        let [blocks_key, drafts_key] = ["block_count", "nextn_predict_layers"].map(|it| format!("{architecture}.{it}"));
        let blocks = checks::size(path, &blocks_key, required(path, &blocks_key, metadata.integer(&blocks_key)?)?)?;
        let drafts = metadata.integer(&drafts_key)?.unwrap_or(0);
        if drafts >= blocks as u64 {
            return Err(Error::invalid_model(path, format!("{drafts_key} is {drafts}, of only {blocks} layers")));
        }
        Ok(Self {
            metadata,
            architecture,
            layers: blocks - drafts as usize,
            draft_layers: drafts as usize,
            layer: None,
        })
    }

    /// The whole name of a key.
    pub(super) fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    /// The value that a key has in the chosen layer, or else in every layer that runs.
    pub(super) fn value(&self, name: &str) -> Result<Option<Value>> {
        let (path, key) = (self.metadata.path(), self.key(name));
        let Some(value) = self.metadata.value(&key) else { return Ok(None) };
        let Some(items) = value.items() else { return Ok(Some(value.clone())) };
        if items.len() != self.layers && items.len() != self.layers + self.draft_layers {
            let reason = format!("key {key:?} has {} values for {} layers", items.len(), self.layers);
            return Err(Error::invalid_model(path, reason));
        }
        if let Some(layer) = self.layer {
            return Ok(Some(items[layer].clone()));
        }
        match (1..self.layers).find(|&layer| items[layer] != items[0]) {
            None => Ok(Some(items[0].clone())),
            Some(layer) => Err(unsupported(
                path,
                format_args!(
                    "layers that differ in {key} ({} in layer 0, {} in layer {layer})",
                    items[0], items[layer]
                ),
            )),
        }
    }

    pub(super) fn integer(&self, name: &str) -> Result<Option<u64>> {
        self.typed(name, "an integer that is not negative", |value| match value {
            Value::Integer(integer) => u64::try_from(*integer).ok(),
            _ => None,
        })
    }

    pub(super) fn float(&self, name: &str) -> Result<Option<f32>> {
        self.typed(name, "a number", |value| match value {
            Value::Float(float) => Some(*float),
            Value::Integer(integer) => Some(*integer as f32),
            _ => None,
        })
    }

    pub(super) fn boolean(&self, name: &str) -> Result<Option<bool>> {
        self.typed(name, "a boolean", |value| match value {
            Value::Boolean(boolean) => Some(*boolean),
            _ => None,
        })
    }

    pub(super) fn string(&self, name: &str) -> Result<Option<String>> {
        self.typed(name, "a string", |value| match value {
            Value::String(string) => Some(string.clone()),
            _ => None,
        })
    }

    /// A count that is not zero. Without a `default`, the key must be there.
    pub(super) fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let (path, key) = (self.metadata.path(), self.key(name));
        match self.integer(name)? {
            Some(value) => checks::size(path, &key, value),
            None => required(path, &key, default),
        }
    }

    /// A count that may be zero, as a missing one is.
    pub(super) fn count(&self, name: &str) -> Result<usize> {
        if self.integer(name)?.is_none_or(|count| count == 0) { Ok(0) } else { self.size(name, None) }
    }

    /// A positive factor. Converters write zero for one that is not used.
    pub(super) fn factor(&self, name: &str) -> Result<Option<f32>> {
        let Some(factor) = self.float(name)?.filter(|&factor| factor != 0.0) else { return Ok(None) };
        checks::positive(self.metadata.path(), &self.key(name), f64::from(factor)).map(|_| Some(factor))
    }

    fn typed<T>(&self, name: &str, expected: &str, take: fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.value(name)? else { return Ok(None) };
        take(&value).map(Some).ok_or_else(|| self.metadata.mismatch(&self.key(name), expected, &value))
    }
}
