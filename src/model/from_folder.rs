//! Opens a Hugging Face folder: config.json and safetensors.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::family::{self, Layout, SAFETENSORS_LAYOUTS, unsupported};
use super::rope::{self, Llama3Scaling};
use super::source::Source;
use super::{Description, Quantisation, Weights, checks};
use crate::format::tensor::Tensors;
use crate::format::{json, safetensors};
use crate::{Error, Result};

pub(super) fn open(folder: &Path, quantisation: Quantisation) -> Result<Weights> {
    let (path, values) = read_config(folder)?;
    assemble(folder, &path, values, || safetensors::open(folder), quantisation)
}

pub(super) fn read_config(folder: &Path) -> Result<(PathBuf, Map<String, Value>)> {
    let path = folder.join("config.json");
    if !path.exists() {
        let reason = "there is no config.json here: give a folder with that and safetensors, or a GGUF file itself";
        return Err(Error::invalid_model(folder, reason));
    }
    json::read(&path).map(|values| (path, values))
}

/// `values` are those of the config.json at `path`.
pub(super) fn assemble(
    folder: &Path,
    path: &Path,
    values: Map<String, Value>,
    tensors: impl FnOnce() -> Result<Tensors>,
    quantisation: Quantisation,
) -> Result<Weights> {
    let config = Config { path, values };
    let layout = Layout::find(SAFETENSORS_LAYOUTS, &config.required::<String>("model_type", None)?, path)?;
    let description = config.describe()?;
    let tied = config.required("tie_word_embeddings", Some(false))?;
    let source = Source { path: folder, layout, tensors: tensors()? };
    Weights::assemble(description, source, tied, quantisation)
}

/// An object in config.json. The defaults below are those of transformers.
struct Config<'a> {
    path: &'a Path,
    values: Map<String, Value>,
}

impl Config<'_> {
    fn describe(&self) -> Result<Description> {
        let path = self.path;
        if self.optional::<Value>("quantization_config")?.is_some() {
            return Err(unsupported(path, "safetensors that are already quantised: use the original model, or a GGUF"));
        }
        let width = self.size("hidden_size", None)?;
        let heads = self.size("num_attention_heads", None)?;
        let head_size = checks::head_size(path, self.size("head_dim", Some(width / heads))?)?;
        let max_context = self.size("max_position_embeddings", Some(2048))?;
        checks::sliding_window(path, self.optional("sliding_window")?, max_context)?;
        Ok(Description {
            layers: self.size("num_hidden_layers", None)?,
            width,
            neurons: self.size("intermediate_size", None)?,
            heads,
            kv_heads: self.size("num_key_value_heads", Some(heads))?,
            head_size,
            vocabulary: self.size("vocab_size", None)?,
            max_context,
            norm_epsilon: self.required("rms_norm_eps", Some(1e-6))?,
            activation: family::activation(&self.required("hidden_act", Some("silu".to_owned()))?, path)?,
            rope_frequencies: self.rope()?.rope_frequencies(head_size)?,
        })
    }

    /// Gathers the RoPE settings. Transformers 5 keeps them all in `rope_parameters`; before it,
    /// scaling was in `rope_scaling` and the rest at the top level.
    fn rope(&self) -> Result<Self> {
        let nested = self.optional("rope_scaling")?.or(self.optional("rope_parameters")?);
        let mut values: Map<String, Value> = nested.unwrap_or_default();
        if values.values().any(Value::is_object) {
            return Err(unsupported(self.path, "RoPE settings that differ from layer to layer"));
        }
        for key in ["rope_theta", "partial_rotary_factor"] {
            if let Some(value) = self.values.get(key) {
                values.entry(key).or_insert_with(|| value.clone());
            }
        }
        Ok(Self { path: self.path, values })
    }

    fn rope_frequencies(&self, head_size: usize) -> Result<Vec<f32>> {
        // Transformers' own Llama ignores it or fails on it, so there is no right answer to match.
        if self.positive("partial_rotary_factor", Some(1.0))? != 1.0 {
            return Err(unsupported(self.path, "partial_rotary_factor in this architecture"));
        }
        let base = self.positive("rope_theta", Some(rope::DEFAULT_BASE))?;
        let scaled = |divisor: &dyn Fn(f64) -> f64| rope::frequencies(head_size, head_size, base, |_, it| divisor(it));
        match self.optional::<String>("rope_type")?.or(self.optional("type")?).as_deref() {
            Some("default") | None => Ok(scaled(&|_| 1.0)),
            Some("linear") => self.positive("factor", None).map(|factor| scaled(&|_| factor)),
            Some("llama3") => {
                let scaling = Llama3Scaling {
                    factor: self.positive("factor", None)?,
                    low_turns: self.positive("low_freq_factor", None)?,
                    high_turns: self.positive("high_freq_factor", None)?,
                    original_context: self.positive("original_max_position_embeddings", None)?,
                };
                if scaling.high_turns < scaling.low_turns {
                    return Err(Error::invalid_model(self.path, "high_freq_factor is less than low_freq_factor"));
                }
                Ok(scaled(&|frequency| scaling.divisor(frequency)))
            }
            Some(other) => Err(unsupported(self.path, format_args!("RoPE scaling of the type {other:?}"))),
        }
    }

    /// `null` counts as absent.
    fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde_json::from_value(self.values.get(key).cloned().unwrap_or_default())
            .map_err(|error| Error::invalid_model(self.path, format!("key {key:?}: {error}")))
    }

    fn required<T: DeserializeOwned>(&self, key: &str, default: Option<T>) -> Result<T> {
        let missing = || Error::invalid_model(self.path, format!("key {key:?} is missing"));
        self.optional(key)?.or(default).ok_or_else(missing)
    }

    fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        checks::size(self.path, key, self.required(key, default)? as u64)
    }

    fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        checks::positive(self.path, key, self.required(key, default)?)
    }
}
