//! `emberline rm`

use std::io::{self, IsTerminal};
use std::path::Path;

use clap::Args;
use indicatif::HumanBytes;
use serde_json::json;

use super::loading::ModelName;
use super::{Failure, Outcome, output};
use crate::Cancel;
use crate::format::hub::Hub;
use crate::format::locate::{Name, interpret, resolve};

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,

    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let name = self.model.required()?;
        let Ok(Name::Hub(model)) = interpret(name) else { return Err(not_in_the_cache(name)) };
        let removal = Hub::from_environment(&Cancel::new()).removal(&model)?.ok_or_else(|| not_in_the_cache(name))?;
        let (model, bytes) = (removal.model.clone(), removal.bytes);
        if !self.yes {
            confirm(&format!(
                "Removing {model} frees {}, and other programs that use the Hugging Face cache lose it too",
                HumanBytes(bytes)
            ))?;
        }
        removal.carry_out()?;
        if json {
            return output::print_json(&json!({"model": model.to_string(), "freed_bytes": bytes}));
        }
        output::print(&format!("{model} is removed, which freed {}\n", HumanBytes(bytes)))
    }
}

fn not_in_the_cache(name: &Path) -> Failure {
    let reason = match resolve(name) {
        Ok(Name::Local(_)) if name.exists() => "is a path, and rm deletes only downloads: delete it yourself",
        Ok(Name::Local(_)) => "belongs to Ollama or LM Studio: remove it there",
        _ => "is not downloaded: see `emberline list`",
    };
    Failure::Other(format!("{} {reason}", name.display()))
}

fn confirm(consequence: &str) -> Outcome {
    if !io::stdin().is_terminal() {
        return Err(Failure::Usage(format!("{consequence}: give --yes to go ahead")));
    }
    output::murmur(&format!("{consequence}. Go ahead? [y/N] "));
    let answer = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    let agrees = ["y", "yes"].contains(&answer.trim().to_lowercase().as_str());
    if agrees { Ok(()) } else { Err(Failure::Other("nothing was removed".into())) }
}
