//! The arguments that name a model and say how to load it, which most commands share.

use std::path::{Path, PathBuf};

use clap::Args;
use indicatif::HumanBytes;

use super::bars::Bars;
use super::{Failure, Outcome, output, values};
use crate::engine::{Engine, on_load};
use crate::format::locate::DEFAULT_MODEL;
use crate::model::{CacheType, Config, Quantisation, Weights};
use crate::plan::{DEFAULT_CONTEXT, DeviceChoice, Guessing, Lane, Options, SideBySide, Summary};
use crate::{Cancel, Result};

#[derive(Args)]
pub(super) struct ModelName {
    /// A GGUF file, a Hugging Face folder, org/repo[:quant] on the hub, a short name such as smollm2-360m, or a name
    /// from `emberline list`
    #[arg(value_name = "MODEL")]
    first: Option<PathBuf>,

    /// The model, if it is not the first argument
    #[arg(short, long, alias = "hf-repo", conflicts_with = "first")]
    model: Option<PathBuf>,
}

impl ModelName {
    pub(super) fn given(&self) -> Option<&Path> {
        self.first.as_deref().or(self.model.as_deref())
    }

    /// The first argument, if the model is named by its flag. It is then no longer a name.
    pub(super) fn take_spare_argument(&mut self) -> Option<PathBuf> {
        self.first.take_if(|_| self.model.is_some())
    }

    pub(super) fn or_default(&self) -> &Path {
        self.given().unwrap_or(Path::new(DEFAULT_MODEL))
    }

    pub(super) fn required(&self) -> Outcome<&Path> {
        self.given().ok_or_else(|| Failure::Usage("name a model, as the first argument or with -m MODEL".into()))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Loading")]
pub(super) struct LoadFlags {
    /// auto, cpu, or an adapter's index or name from `emberline devices`
    #[arg(long, default_value = "auto", value_parser = |text: &str| text.parse::<DeviceChoice>())]
    device: DeviceChoice,

    /// The most GPU memory to use, such as 22GiB, 512MiB or 8g [default: what is free, less a margin]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    vram_budget: Option<u64>,

    /// The most RAM to use; past it, experts and prepared neurons are read from disk [default: what is available, less a margin]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    ram_budget: Option<u64>,

    /// Tokens in the context, such as 8192 or 8k; 0 is the model's limit [default: 4096, and a reply makes it grow up to that limit]
    #[arg(short, long = "ctx-size", visible_alias = "context", value_name = "N", value_parser = values::tokens)]
    context: Option<usize>,

    /// CPU threads [default: chosen for the machine]
    #[arg(short, long, value_name = "N", value_parser = values::count::<1>)]
    threads: Option<usize>,

    /// How safetensors weights are quantised on load: q8_0, q4_0 or none
    #[arg(long, value_name = "TYPE", default_value_t)]
    pub quant: Quantisation,

    /// The share of feed-forward bytes to keep in VRAM, from 0 to 1 [default: all that fit]
    #[arg(long, value_name = "SHARE", value_parser = values::share::<f64>)]
    hot_ratio: Option<f64>,

    /// The lanes that run cold neurons: any of staged,direct,cpu [default: chosen by measurement]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    lanes: Option<Vec<Lane>>,

    /// Skip no neuron that could matter
    #[arg(long, conflicts_with_all = ["threshold", "fetch"])]
    exact: bool,

    /// How sure the predictor must be to run a neuron, between 0 and 1; lower runs more [default: the model's own]
    #[arg(long, value_name = "SHARE", value_parser = values::share::<f32>)]
    threshold: Option<f32>,

    /// Lower that threshold around digits, punctuation and code
    #[arg(long, conflicts_with = "exact")]
    adaptive_threshold: bool,

    /// For a prepared SwiGLU model: the cold bytes to read for each token, as a share of an exact run's
    /// [default: the least that adds a KL under 0.05]
    #[arg(long, value_name = "SHARE", value_parser = values::share::<f64>)]
    fetch: Option<f64>,

    /// How the KV cache is stored: f16, or q8_0 for about half the size
    #[arg(long, value_name = "TYPE", default_value_t)]
    cache_type: CacheType,

    /// The `--parallel` that a command was given, if it has one.
    #[arg(skip)]
    pub replies: Option<usize>,
}

impl LoadFlags {
    pub(super) fn context(&self, model: &Config) -> usize {
        match self.context {
            None => DEFAULT_CONTEXT.min(model.max_context),
            Some(0) => model.max_context,
            Some(tokens) => tokens,
        }
    }

    /// For a command with a default of its own, which keeps to the model's limit itself.
    pub(super) fn given_context(&self) -> Option<usize> {
        self.context.map(|tokens| if tokens == 0 { usize::MAX } else { tokens })
    }

    pub(super) fn steers_skipping(&self) -> bool {
        self.exact || self.fetch.is_some() || self.threshold.is_some() || self.adaptive_threshold
    }

    pub(super) fn options(&self, context: usize) -> Options {
        Options {
            device: self.device.clone(),
            vram_budget: self.vram_budget,
            ram_budget: self.ram_budget,
            hot_ratio: self.hot_ratio,
            lanes: self.lanes.clone(),
            exact: self.exact,
            threshold: self.threshold,
            adaptive_threshold: self.adaptive_threshold,
            fetch: self.fetch,
            cache_type: self.cache_type,
            context: Some(context),
            context_grows: false,
            side_by_side: SideBySide::default(),
            replies: self.replies,
            threads: self.threads,
            capture: None,
            guessing: Guessing::default(),
        }
    }
}

/// Loads the weights of the model with this `name`, and says what went where.
pub(super) fn load(name: &str, weights: Weights, options: &Options, bars: &Bars) -> Result<Engine> {
    let engine = load_silently(weights, options, bars)?;
    say_loaded(name, engine.summary(), engine.summary().expected_tokens_per_second);
    Ok(engine)
}

pub(super) fn load_silently(weights: Weights, options: &Options, bars: &Bars) -> Result<Engine> {
    let engine = Engine::load(weights, options, &on_load(&bars.on_progress(), &Cancel::new()))?;
    bars.clear();
    Ok(engine)
}

pub(super) fn say_loaded(name: &str, summary: &Summary, speed: Option<f64>) {
    output::say(format_args!("{name} on {}: {}", summary.device, in_words(summary, speed)));
    say_notes(summary);
}

pub(super) fn say_notes(summary: &Summary) {
    for note in &summary.notes {
        output::say(format_args!("note: {note}"));
    }
}

/// Each lane with its share of the cold neurons, if there are any lanes.
pub(super) fn lanes(summary: &Summary) -> Option<String> {
    let shares = summary.lanes.iter().zip(&summary.lane_shares);
    let lanes: Vec<_> = shares.map(|(lane, &share)| format!("{lane} {}", output::percent(share))).collect();
    (!lanes.is_empty()).then(|| lanes.join(", "))
}

/// What is where, and the `speed` to expect.
pub(super) fn in_words(summary: &Summary, speed: Option<f64>) -> String {
    let tiers = [(summary.vram_bytes, "in VRAM"), (summary.host_bytes, "in RAM"), (summary.disk_bytes, "on disk")];
    let used = tiers.into_iter().filter(|(bytes, _)| *bytes > 0);
    let used: Vec<_> = used.map(|(bytes, place)| format!("{} {place}", HumanBytes(bytes))).collect();
    let mut parts = vec![used.join(", ")];
    if matches!(summary.selector, "classifier" | "sketch") {
        parts.push("skipping neurons".into());
    }
    if summary.draft_bytes > 0 {
        parts.push(format!("guessing ahead by {}", summary.draft.join(" and ")));
    }
    parts.push(format!("a context of {} tokens", summary.context));
    parts.extend(summary.expected_tokens_per_second_with_draft.or(speed).map(output::speed));
    parts.join("; ")
}
