//! What a user can ask of a plan.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::Serialize;

use super::MAX_TREE_ROWS;
use crate::model::{CacheType, Weights};
use crate::{Error, Result};

pub(crate) const MAX_THREADS: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub device: DeviceChoice,
    pub vram_budget: Option<u64>,
    pub ram_budget: Option<u64>,
    /// The share of feed-forward bytes in VRAM, predictors included.
    pub hot_ratio: Option<f64>,
    pub lanes: Option<Vec<Lane>>,
    /// Leaves the predictors and the sketches out.
    pub exact: bool,
    /// The least probability that selects a neuron.
    pub threshold: Option<f32>,
    /// Lowers the threshold around digits, punctuation and code.
    pub adaptive_threshold: bool,
    /// What a sketched model reads of the cold bytes that an exact run reads.
    pub fetch: Option<f64>,
    pub context: Option<usize>,
    /// Whether the model will be planned again for a longer context, and must then find its cached pages alike.
    pub context_grows: bool,
    /// The KV cache holds one context, or these if they need more.
    pub side_by_side: SideBySide,
    /// How many replies the user wants written at once. Each gets a recurrent state, if the model has any and they fit.
    pub replies: Option<usize>,
    pub cache_type: CacheType,
    pub threads: Option<usize>,
    /// What batches may be asked to hand back, beside their logits.
    pub capture: Option<Capture>,
    pub guessing: Guessing,
}

/// What guesses a reply's next tokens, so that one pass can verify several.
#[derive(Clone, Debug, Default)]
pub(crate) struct Guessing {
    /// Whether guesses are looked up in the text so far.
    pub looks_up: bool,
    pub drafter: Option<Drafter>,
    /// Whether the user named the source. Any other is left out where it would not help.
    pub is_named: bool,
    /// The rows of a verifying pass for each reply, with the last known token, if they are not to be chosen.
    pub rows: Option<usize>,
    /// Why there is no drafter, where the user might expect one.
    pub note: Option<String>,
    /// Whether this model itself guesses for another, and whether it does so as an MTP head.
    pub is_drafter: bool,
    pub is_mtp_head: bool,
}

/// A small model, or an MTP head.
#[derive(Clone, Debug)]
pub(crate) struct Drafter {
    /// What to call it in a message.
    pub name: String,
    pub weights: Arc<Weights>,
}

impl Guessing {
    pub(crate) fn is_on(&self) -> bool {
        self.looks_up || self.drafter.is_some()
    }

    /// Whether each pass hands back the residual stream after its last layer. An MTP head reads its model's, and then its own.
    pub(crate) fn returns_residual(&self) -> bool {
        self.is_mtp_head || self.has_mtp_head()
    }

    pub(crate) fn has_mtp_head(&self) -> bool {
        self.drafter.as_ref().is_some_and(|drafter| drafter.weights.is_mtp_head())
    }
}

/// So many `sequences`, of so many `tokens` each, that are all open at once.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SideBySide {
    pub sequences: usize,
    pub tokens: usize,
}

/// A GPU's commands are recorded as the model loads, so what will be captured must be known then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Capture {
    /// The energy in the neurons that a decoded token skips, which are computed only to measure it.
    Energy,
    /// The residual stream after the last layer, in place of logits. Batches then skip neurons as decoding does,
    /// whichever are hot, so that `prepare` can try what skipping costs.
    Residual,
    /// That stream, and what the model's only layer sees and does.
    Layer,
}

impl Options {
    pub(crate) fn for_trial(&self) -> Self {
        Self { capture: Some(Capture::Residual), exact: false, fetch: None, threshold: None, ..self.clone() }
    }

    pub(crate) fn computes_logits(&self) -> bool {
        matches!(self.capture, None | Some(Capture::Energy))
    }

    pub(crate) fn is_trial(&self) -> bool {
        self.capture == Some(Capture::Residual)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let problem = if self.hot_ratio.is_some_and(|ratio| !(0.0..=1.0).contains(&ratio)) {
            "the hot ratio must lie between 0 and 1".into()
        } else if self.threshold.is_some_and(|threshold| !(0.0..=1.0).contains(&threshold)) {
            "the threshold must lie between 0 and 1".into()
        } else if self.fetch.is_some_and(|fetch| !(0.0..=1.0).contains(&fetch)) {
            "the share to fetch must lie between 0 and 1".into()
        } else if self.context == Some(0) {
            "the context must hold at least one token".into()
        } else if self.threads.is_some_and(|threads| !(1..=MAX_THREADS).contains(&threads)) {
            format!("the number of threads must lie between 1 and {MAX_THREADS}")
        } else if self.guessing.rows.is_some_and(|rows| !(1..=MAX_TREE_ROWS).contains(&rows)) {
            format!("the rows of a verifying pass must lie between 1 and {MAX_TREE_ROWS}")
        } else if self.lanes.as_ref().is_some_and(Vec::is_empty) {
            "name at least one lane: staged, direct or cpu".into()
        } else {
            return Ok(());
        };
        Err(Error::InvalidInput(problem))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum DeviceChoice {
    #[default]
    Auto,
    Cpu,
    Index(usize),
    /// Part of an adapter's name, in any case.
    Name(String),
}

impl FromStr for DeviceChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.to_lowercase().as_str() {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            _ => text.parse().map_or_else(|_| Self::Name(text.into()), Self::Index),
        })
    }
}

/// A way to run the cold weights, which are those that VRAM does not hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Lane {
    /// Threads copy them into upload buffers.
    Staged,
    /// The GPU reads them from host memory.
    Direct,
    /// Threads compute them where they lie.
    Cpu,
}

impl Lane {
    pub(crate) const ALL: [Self; 3] = [Self::Staged, Self::Direct, Self::Cpu];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Staged => "staged",
            Self::Direct => "direct",
            Self::Cpu => "cpu",
        }
    }
}

impl FromStr for Lane {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|lane| lane.name().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| format!("there is no lane `{text}`: choose from staged, direct and cpu"))
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
