//! Reads RoPE's frequencies from a config.json.

use serde_json::{Map, Value};

use super::LongRope;
use super::checks::{self, unsupported};
use super::config_json::{ConfigJson, SLIDING_LAYER};
use super::rope::{self, Llama3Scaling, Rope, Yarn};
use crate::{Error, Result};

impl ConfigJson<'_> {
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

    /// Gathers the RoPE settings of one of the `layer_types`, in a family whose sliding layers have their own.
    pub(super) fn rope_settings_of(&self, kind: &str) -> Result<Self> {
        let by_kind = Self { path: self.path, values: self.optional("rope_parameters")?.unwrap_or_default() };
        let mut values: Map<_, _> = by_kind.optional(kind)?.unwrap_or_default();
        // Before transformers 5, the scaling was that of the layers with no window.
        let base_key = if kind == SLIDING_LAYER { "rope_local_base_freq" } else { "rope_theta" };
        if kind != SLIDING_LAYER {
            values.extend(self.optional::<Map<_, _>>("rope_scaling")?.unwrap_or_default());
        }
        if let Some(base) = self.optional::<Value>(base_key)? {
            values.entry("rope_theta").or_insert(base);
        }
        Ok(Self { path: self.path, values })
    }

    pub(super) fn rope_type(&self) -> Result<String> {
        Ok(self.optional("rope_type")?.or(self.optional("type")?).unwrap_or_else(|| "default".into()))
    }

    /// How many of a head's values turn. `usual_share` is `None` in a family that always turns them all.
    fn rotated(&self, head_size: usize, usual_share: Option<f64>) -> Result<usize> {
        let share = self.positive("partial_rotary_factor", usual_share.or(Some(1.0)))?;
        // Transformers' own Llama ignores it or fails on it, so there is no right answer to match.
        if usual_share.is_none() && share != 1.0 {
            return Err(unsupported(self.path, "partial_rotary_factor in this architecture"));
        }
        checks::rotated(self.path, (head_size as f64 * share) as usize, head_size)
    }

    /// The rotations that these settings give. `usual_share` is as for `rotated`.
    pub(super) fn rope(
        &self,
        head_size: usize,
        usual_share: Option<f64>,
        max_context: usize,
        usual_base: f64,
    ) -> Result<Rope> {
        let (kind, base) = (self.rope_type()?, self.positive("rope_theta", Some(usual_base))?);
        if kind == "proportional" {
            return self.proportional(head_size, base);
        }
        let rotated = self.rotated(head_size, usual_share)?;
        let scaled = |divisor: &dyn Fn(f64) -> f64| {
            Rope::new(rope::frequencies(head_size, rotated, base, |_, it| divisor(it))).over(rotated)
        };
        match kind.as_str() {
            "default" => Ok(scaled(&|_| 1.0)),
            "linear" => self.positive("factor", None).map(|factor| scaled(&|_| factor)),
            "llama3" => {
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
            "longrope" | "su" => self.long_rope(head_size, rotated, base, max_context),
            // Phi-3's first checkpoints call it so.
            "yarn" if self.values.contains_key("long_factor") => self.long_rope(head_size, rotated, base, max_context),
            "yarn" => {
                let yarn = self.yarn(max_context as f64)?;
                let frequencies =
                    rope::frequencies(head_size, rotated, base, |pair, _| yarn.divisor(pair, rotated, base));
                Ok(yarn.rope(frequencies).over(rotated))
            }
            other => Err(unsupported(
                self.path,
                format_args!(
                    "RoPE scaling of the type {other:?} (supported: linear, llama3, longrope, proportional, yarn)"
                ),
            )),
        }
    }

    /// The frequencies are those of a whole head, but only the fastest pairs turn.
    fn proportional(&self, head_size: usize, base: f64) -> Result<Rope> {
        let turning = (self.positive("partial_rotary_factor", Some(1.0))? * head_size as f64 / 2.0) as usize;
        let factor = self.positive("factor", Some(1.0))?;
        let divisor = |pair, _| if pair < turning { factor } else { f64::INFINITY };
        Ok(Rope::new(rope::frequencies(head_size, head_size, base, divisor)))
    }

    /// LongRoPE (Ding et al., 2024) lists a divisor for each pair: one list for short texts, and one for long.
    fn long_rope(&self, head_size: usize, rotated: usize, base: f64, max_context: usize) -> Result<Rope> {
        let divided_by = |key| {
            let divisors: Vec<f64> = self.required(key, None)?;
            if divisors.len() != rotated / 2 || divisors.iter().any(|&divisor| divisor <= 0.0) {
                return Err(Error::invalid_model(self.path, format!("{key} is not {} positive numbers", rotated / 2)));
            }
            Ok(rope::frequencies(head_size, rotated, base, |pair, _| divisors[pair]))
        };
        let original_context = self.size("original_max_position_embeddings", Some(max_context))?;
        let factor = self.positive("factor", Some(max_context as f64 / original_context as f64))?;
        let usual_scale = (1.0 + factor.max(1.0).ln() / (original_context as f64).ln()).sqrt();
        let mut rope = Rope::new(divided_by("short_factor")?).over(rotated);
        rope.spec.scale = self.positive("attention_factor", Some(usual_scale))? as f32;
        rope.spec.long = Some(LongRope { original_context, frequencies: divided_by("long_factor")? });
        Ok(rope)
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
}
