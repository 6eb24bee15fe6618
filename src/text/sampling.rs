//! The settings that choose a token, and where a model keeps its own.

use serde_json::Value;

use crate::format::gguf::Metadata;
use crate::{Error, Result};

/// How the next token is chosen. The meanings and the defaults are llama.cpp's, and so is the order: penalties,
/// `top_k`, `top_p`, `min_p`, `temperature`, then the draw.
///
/// ```
/// let mut sampling = emberline::Sampling::default();
/// sampling.temperature = 0.6;
/// sampling.seed = Some(7);
/// ```
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits before the draw; 0 always takes the likeliest token. Default: 0.8.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all. Default: 40.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities add up to this; 1 keeps all. Default: 0.95.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the likeliest; 0 keeps all. Default: 0.05.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of the last 64 tokens. Default: 1, which is off.
    pub repeat_penalty: f32,
    /// Subtracted once from the logit of any of the last 64 tokens. Default: 0.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit for each time that it is among the last 64. Default: 0.
    pub frequency_penalty: f32,
    /// The same seed and logits give the same tokens on every platform. Default: `None`, a fresh seed each time.
    pub seed: Option<u64>,
}

impl Sampling {
    /// Sets [`temperature`](Self::temperature).
    #[must_use]
    pub fn with_temperature(mut self, temperature: f32) -> Self {
        self.temperature = temperature;
        self
    }

    /// Sets [`top_k`](Self::top_k).
    #[must_use]
    pub fn with_top_k(mut self, top_k: usize) -> Self {
        self.top_k = top_k;
        self
    }

    /// Sets [`top_p`](Self::top_p).
    #[must_use]
    pub fn with_top_p(mut self, top_p: f32) -> Self {
        self.top_p = top_p;
        self
    }

    /// Sets [`min_p`](Self::min_p).
    #[must_use]
    pub fn with_min_p(mut self, min_p: f32) -> Self {
        self.min_p = min_p;
        self
    }

    /// Sets [`repeat_penalty`](Self::repeat_penalty).
    #[must_use]
    pub fn with_repeat_penalty(mut self, repeat_penalty: f32) -> Self {
        self.repeat_penalty = repeat_penalty;
        self
    }

    /// Sets [`presence_penalty`](Self::presence_penalty).
    #[must_use]
    pub fn with_presence_penalty(mut self, presence_penalty: f32) -> Self {
        self.presence_penalty = presence_penalty;
        self
    }

    /// Sets [`frequency_penalty`](Self::frequency_penalty).
    #[must_use]
    pub fn with_frequency_penalty(mut self, frequency_penalty: f32) -> Self {
        self.frequency_penalty = frequency_penalty;
        self
    }

    /// Sets [`seed`](Self::seed).
    #[must_use]
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: None,
        }
    }
}

impl Sampling {
    /// Always takes the likeliest token, with no penalties.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    /// Settings from a model's temperature, top-p, min-p and repeat penalty. They are advice, so a bad one is left out.
    fn recommended(values: [Option<f32>; 4]) -> Self {
        let mut sampling = Self::default();
        for (index, value) in values.into_iter().enumerate() {
            let Some(value) = value else { continue };
            let mut tried = sampling.clone();
            *[&mut tried.temperature, &mut tried.top_p, &mut tried.min_p, &mut tried.repeat_penalty][index] = value;
            match tried.validate() {
                Ok(()) => sampling = tried,
                Err(error) => log::warn!("ignoring a setting that the model recommends: {error}"),
            }
        }
        sampling
    }

    pub(super) fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let [temperature, top_p, min_p, penalty] =
            ["temp", "top_p", "min_p", "penalty_repeat"].map(|key| metadata.float(&format!("general.sampling.{key}")));
        let mut sampling = Self::recommended([temperature?, top_p?, min_p?, penalty?]);
        // The getter refuses -1, which files use for "all".
        if let Some(top_k) = metadata.integer("general.sampling.top_k").unwrap_or(Some(0)) {
            sampling.top_k = top_k.try_into().unwrap_or(0);
        }
        Ok(sampling)
    }

    pub(super) fn from_generation_config(config: &Value) -> Self {
        let keys = ["temperature", "top_p", "min_p", "repetition_penalty"];
        let mut sampling = Self::recommended(keys.map(|key| config[key].as_f64().map(|value| value as f32)));
        if let Some(top_k) = config["top_k"].as_i64() {
            sampling.top_k = top_k.try_into().unwrap_or(0);
        }
        if config["do_sample"] == false {
            sampling.temperature = 0.0;
        }
        sampling
    }

    pub(super) fn validate(&self) -> Result<()> {
        let check = |name: &str, value: f32, in_range: bool, range: &str| {
            if value.is_finite() && in_range {
                Ok(())
            } else {
                Err(Error::InvalidInput(format!("{name} is {value}, but must be {range}")))
            }
        };
        check("the temperature", self.temperature, self.temperature >= 0.0, "a finite number, 0 or more")?;
        check("top-p", self.top_p, (0.0..=1.0).contains(&self.top_p), "between 0 and 1")?;
        check("min-p", self.min_p, (0.0..=1.0).contains(&self.min_p), "between 0 and 1")?;
        check("the repeat penalty", self.repeat_penalty, self.repeat_penalty > 0.0, "a finite number above 0")?;
        check("the presence penalty", self.presence_penalty, true, "a finite number")?;
        check("the frequency penalty", self.frequency_penalty, true, "a finite number")
    }
}
