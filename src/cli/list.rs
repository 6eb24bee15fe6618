//! `emberline list`

use clap::Args;
use indicatif::HumanBytes;
use serde_json::json;

use super::{Outcome, output};
use crate::catalogue;
use crate::format::at_hand::{self, LocalModel, Source};

#[derive(Args)]
pub(super) struct Arguments {
    /// List the short names instead, each with its model on the hub
    #[arg(long, alias = "catalog")]
    catalogue: bool,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        if self.catalogue {
            return list_catalogue(json);
        }
        let models = at_hand::models();
        if json {
            let entry = |LocalModel { name, source, location }: &LocalModel| json!({"name": name, "source": source, "bytes": location.bytes(), "path": location.path().to_string_lossy()});
            return output::print_json(&json!({"models": models.iter().map(entry).collect::<Vec<_>>()}));
        } else if models.is_empty() {
            output::say("There are no models yet. `emberline list --catalogue` has some names for `emberline pull`.");
            return Ok(());
        }
        let mut rows = vec![["NAME", "SIZE", "KEPT BY"].map(String::from).to_vec()];
        for LocalModel { name, source, location } in models {
            rows.push(vec![name, HumanBytes(location.bytes()).to_string(), keeper(source).into()]);
        }
        output::print_columns(&rows)
    }
}

fn keeper(source: Source) -> &'static str {
    match source {
        Source::HuggingFace => "Hugging Face cache",
        Source::Ollama => "Ollama",
        Source::LmStudio => "LM Studio",
    }
}

fn list_catalogue(json: bool) -> Outcome {
    if json {
        let entries: Vec<_> = catalogue().iter().map(|(name, model)| json!({"name": name, "model": model})).collect();
        return output::print_json(&json!({"models": entries}));
    }
    let rows = [("NAME", "ON THE HUB")].into_iter().chain(catalogue());
    output::print_columns(&rows.map(|(name, model)| vec![name.into(), model.into()]).collect::<Vec<_>>())
}
