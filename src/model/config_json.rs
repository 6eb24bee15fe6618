//! The keys of a Hugging Face config.json. Their defaults are those of transformers.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::checks::{self, unsupported};
use super::rope::{self, Llama3Scaling, Rope, Yarn};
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

    /// Gathers the RoPE settings. Transformers 5 keeps them all in `rope_parameters`; before it,
    /// scaling was in `rope_scaling` and the rest at the top level.
    pub(super) fn rope_settings(&self) -> Result<Self> {
        let scaling = self.optional::<Map<_, _>>("rope_scaling")?.filter(|scaling| !scaling.is_empty());
        let mut values = scaling.or(self.optional("rope_parameters")?).unwrap_or_default();
        if values.values().any(Value::is_object) {
            return Err(unsupported(self.path, "RoPE settings that differ from layer to layer"));
        }
        for key in ["rope_theta", "partial_rotary_factor"] {
            if let Some(value) = self.values.get(key) {
                values.entry(key).or_insert_with(|| value.clone());
            }
        }
        // Here alone transformers prefers the top level.
        let key = "original_max_position_embeddings";
        values.extend(self.optional::<Value>(key)?.map(|value| (key.into(), value)));
        Ok(Self { path: self.path, values })
    }

    /// How many of a head's values turn. `usual_share` is `None` in a family that always turns them all.
    pub(super) fn rotated(&self, head_size: usize, usual_share: Option<f64>) -> Result<usize> {
        let share = self.positive("partial_rotary_factor", usual_share.or(Some(1.0)))?;
        // Transformers' own Llama ignores it or fails on it, so there is no right answer to match.
        if usual_share.is_none() && share != 1.0 {
            return Err(unsupported(self.path, "partial_rotary_factor in this architecture"));
        }
        checks::rotated(self.path, (head_size as f64 * share) as usize, head_size)
    }

    pub(super) fn rope(&self, head_size: usize, rotated: usize, max_context: usize, usual_base: f64) -> Result<Rope> {
        if self.optional::<f64>("llama_4_scaling_beta")?.is_some_and(|beta| beta != 0.0) {
            return Err(unsupported(self.path, "queries that are scaled by their position (llama_4_scaling_beta)"));
        }
        let base = self.positive("rope_theta", Some(usual_base))?;
        let scaled = |divisor: &dyn Fn(f64) -> f64| {
            Rope::new(rope::frequencies(head_size, rotated, base, |_, it| divisor(it))).over(rotated)
        };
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
            Some("yarn") => {
                let yarn = self.yarn(max_context as f64)?;
                let frequencies =
                    rope::frequencies(head_size, rotated, base, |pair, _| yarn.divisor(pair, rotated, base));
                Ok(yarn.rope(frequencies).over(rotated))
            }
            Some(other) => Err(unsupported(
                self.path,
                format_args!("RoPE scaling of the type {other:?} (supported: linear, llama3, yarn)"),
            )),
        }
    }

    fn yarn(&self, max_context: f64) -> Result<Yarn> {
        let original_context = self.positive("original_max_position_embeddings", Some(max_context))?;
        let factor = self.positive("factor", Some(max_context / original_context))?;
        let usual_scale = match (self.optional::<f64>("mscale")?, self.optional::<f64>("mscale_all_dim")?) {
            (Some(own), Some(all)) if own * all != 0.0 => Yarn::scale(factor, own) / Yarn::scale(factor, all),
            _ => Yarn::scale(factor, 1.0),
        };
        Ok(Yarn {
            factor,
            original_context,
            fast_turns: self.positive("beta_fast", Some(Yarn::FAST_TURNS))?,
            slow_turns: self.positive("beta_slow", Some(Yarn::SLOW_TURNS))?,
            truncates: self.required("truncate", Some(true))?,
            scale: self.positive("attention_factor", Some(usual_scale))?,
        })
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

    fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        checks::positive(self.path, key, self.required(key, default)?)
    }
}
