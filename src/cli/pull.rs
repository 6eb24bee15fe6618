//! `emberline pull`

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use clap::Args;
use indicatif::HumanBytes;
use serde_json::json;

use super::bars::Bars;
use super::drafting::DraftFlags;
use super::loading::ModelName;
use super::{Failure, Outcome, output};
use crate::Cancel;
use crate::engine::{on_download, preview};
use crate::format::hub::Hub;
use crate::format::locate::{Location, Name, interpret, resolve};
use crate::model::Quantisation;

#[derive(Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    model: ModelName,
}

impl Arguments {
    pub(super) fn run(&self, json: bool) -> Outcome {
        let name = self.model.required()?;
        let Ok(Name::Hub(model)) = interpret(name) else {
            resolve(name)?;
            let name = name.display();
            return Err(Failure::Other(format!("{name} is on this machine and not on the hub: run it as it is")));
        };
        let hub = Hub::from_environment(&Cancel::new());
        let before = hub.find_cached(&model);
        let location = hub.pull(&model, Some(preview::check), &on_download(&Bars::default().on_progress()))?;
        if before.is_none() {
            DraftFlags::default().request(Quantisation::default(), &Bars::default()).fetch_paired(name)?;
        }
        let status = match before {
            None => "downloaded",
            Some(before) if blobs(&before) == blobs(&location) => "up to date",
            Some(_) => "updated",
        };
        let (path, bytes) = (location.path().to_string_lossy(), location.bytes());
        if json {
            return output::print_json(
                &json!({"model": model.to_string(), "status": status, "bytes": bytes, "path": path}),
            );
        }
        output::print(&format!("{model} is {status}: {} in {path}\n", HumanBytes(bytes)))
    }
}

/// What a model's files link to. A newer commit links to the same blob where it has not changed a file.
fn blobs(location: &Location) -> BTreeSet<PathBuf> {
    let files = match location {
        Location::Gguf(file) => vec![file.clone()],
        Location::Folder(folder) => fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect(),
    };
    files.iter().filter(|file| file.is_file()).flat_map(fs::canonicalize).collect()
}
