//! `emberline plan`

use std::path::Path;

use clap::Args;
use indicatif::HumanBytes;
use serde::Serialize;

use super::bars::Bars;
use super::drafting::DraftFlags;
use super::loading::{self, LoadFlags, ModelName};
use super::output::{self, Table};
use super::quants::{self, Quant};
use super::{Outcome, report};
use crate::Cancel;
use crate::engine::{Engine, preview};
use crate::model::Weights;
use crate::plan::{Options, Summary};

const EXAMPLES: &str = "\
Examples:
  emberline plan model.gguf
  emberline plan Qwen/Qwen3-8B-GGUF
  emberline plan model.gguf --vram-budget 22GiB -c 8192 --json";

#[derive(Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    #[command(flatten)]
    load: LoadFlags,

    #[command(flatten)]
    drafting: DraftFlags,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let name = self.model.required()?;
        let quants = quants::plan_each(name, &self.load, &|weights| self.plan_of(name, weights));
        let summary = quants::usual_plan(&quants).map_or_else(|| self.plan(name), Ok);
        // The table of quants serves even if the repository has no usual one, or that one does not fit.
        let summary = if quants.is_empty() { Some(summary?) } else { summary.ok() };
        if summary.is_none() {
            quants::check_any_fits(&quants)?;
        }
        if let Some(summary) = &summary {
            loading::say_notes(summary);
        }
        if json {
            return output::print_json(&Report { summary, quants });
        }
        if let Some(summary) = &summary {
            table(summary).print("")?;
            if !summary.kl_curve.is_empty() {
                output::print(&format!("\n{}", report::curve(&summary.kl_curve)))?;
            }
        }
        if !quants.is_empty() {
            output::print(if summary.is_some() { "\n" } else { "" })?;
            quants::print(&quants)?;
        }
        Ok(())
    }

    fn plan(&self, name: &Path) -> crate::Result<Summary> {
        let weights = preview::shapes(name, self.load.quant, &Bars::default().on_progress(), &Cancel::new())?;
        self.plan_of(name, &weights)
    }

    fn plan_of(&self, name: &Path, weights: &Weights) -> crate::Result<Summary> {
        let guessing = self.drafting.request(self.load.quant, &Bars::default()).for_plan(name, weights)?;
        Engine::plan(weights, &Options { guessing, ..self.load.options(self.load.context(&weights.config)) })
    }
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    summary: Option<Summary>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    quants: Vec<Quant>,
}

fn table(summary: &Summary) -> Table {
    let if_any = |bytes| (bytes > 0).then_some(HumanBytes(bytes));
    let budget = HumanBytes(summary.vram_budget_bytes);
    let mut table = Table::default();
    table.row("device", &summary.device);
    table.row_if("VRAM", if_any(summary.vram_bytes).map(|used| format!("{used} of a budget of {budget}")));
    table.row_if("  weights", if_any(summary.vram_weight_bytes));
    table.row("RAM", HumanBytes(summary.host_bytes));
    table.row_if("  pinned", if_any(summary.pinned_bytes));
    table.row_if("disk", if_any(summary.disk_bytes));
    table.row("context", format!("{} tokens, in a cache of {}", summary.context, HumanBytes(summary.cache_bytes)));
    table.row("more cache in RAM", format!("up to {}", HumanBytes(summary.swap_bytes)));
    table.row("hot ratio", output::percent(summary.hot_ratio));
    table.row("selector", summary.selector);
    table.row_if("fetch", summary.fetch);
    table.row_if("lanes", loading::lanes(summary));
    table.row("threads", summary.threads);
    table.row_if("speed", summary.expected_tokens_per_second.map(output::speed));
    table.row_if("guesses", (!summary.draft.is_empty()).then(|| summary.draft.join(", ")));
    table.row_if("  memory", if_any(summary.draft_bytes));
    table.row_if("  speed", summary.expected_tokens_per_second_with_draft.map(output::speed));
    table
}
