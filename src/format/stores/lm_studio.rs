//! LM Studio's store, which mirrors the hub as `PUBLISHER/MODEL/FILE.gguf`.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::format::choice::{self, files_under, gguf_models};
use crate::format::json;
use crate::format::locate::{HubModel, Location, Needs};

const MOST_SETTINGS_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Settings {
    downloads_folder: PathBuf,
}

/// A pointer file says where LM Studio's home is, and its settings may put the models elsewhere again.
pub(super) fn models_folder(user_home: &Path) -> PathBuf {
    let pointer = fs::read_to_string(user_home.join(".lmstudio-home-pointer")).ok().map(|text| text.trim().into());
    let homes = pointer.into_iter().chain([user_home.join(".cache").join("lm-studio")]);
    let home = homes.into_iter().find(|home: &PathBuf| home.is_dir()).unwrap_or_else(|| user_home.join(".lmstudio"));
    let settings = json::read::<Settings>(&home.join("settings.json"), MOST_SETTINGS_BYTES);
    settings.map_or_else(|_| home.join("models"), |settings| settings.downloads_folder)
}

/// Only GGUF files count: its other models are in MLX's form.
pub(super) fn find(store: &Path, model: &HubModel) -> Option<Location> {
    let folder = store.join(&model.owner).join(&model.name);
    let mut files = files_under(&folder);
    files.retain(|file| file.ends_with(".gguf"));
    choice::find(model, Needs::Everything, &files, &folder).ok()
}

pub(super) fn models(store: &Path) -> Vec<HubModel> {
    let mut files = files_under(store);
    files.sort();
    let mut models = Vec::new();
    for file in gguf_models(&files) {
        if let [owner, name, .., last] = file.split('/').collect::<Vec<_>>()[..] {
            models.extend([format!("{owner}/{name}"), format!("{owner}/{name}:{last}")].map(|it| HubModel::parse(&it)));
        }
    }
    models.into_iter().flatten().collect()
}
