//! `emberline show`

use std::cmp::Reverse;

use clap::Args;
use indicatif::{HumanBytes, HumanCount};
use serde_json::json;

use super::Outcome;
use super::loading::ModelName;
use super::output::{self, Table};
use crate::engine::preview;
use crate::{Cancel, ModelInfo};

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let (info, location) = preview::info(self.model.required()?, &Cancel::new())?;
        let path = location.map(|location| location.path().to_string_lossy().into_owned());
        if json {
            let mut fields = json!(info);
            fields["path"] = path.into();
            return output::print_json(&fields);
        }
        let mut table = table(&info);
        table.row("files", path.unwrap_or_else(|| "not downloaded".into()));
        table.print("")
    }
}

fn table(info: &ModelInfo) -> Table {
    let mut types: Vec<_> = info.types.iter().collect();
    types.sort_by_key(|&(_, bytes)| Reverse(bytes));
    let share =
        |(name, &bytes): (&String, &u64)| format!("{name} {}", output::percent(bytes as f64 / info.bytes as f64));
    let yes_or_no = |holds| if holds { "yes" } else { "no" };
    let mut table = Table::default();
    table.row("family", &info.family);
    table.row("parameters", HumanCount(info.parameters));
    table.row("size", HumanBytes(info.bytes));
    table.row("types", types.into_iter().map(share).collect::<Vec<_>>().join(", "));
    table.row("layers", info.layers);
    table.row_if("experts", (info.experts > 0).then_some(info.experts));
    table.row("trained context", format!("{} tokens", HumanCount(info.trained_context as u64)));
    table.row("chat", yes_or_no(info.chat));
    table.row("tools", if info.chat && !info.tools { "only in a built-in form" } else { yes_or_no(info.tools) });
    table.row("reasoning", yes_or_no(info.reasoning));
    table.row("MTP", yes_or_no(info.mtp));
    table
}
