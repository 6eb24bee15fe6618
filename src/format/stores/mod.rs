//! The models that Ollama and LM Studio have downloaded. They run where they lie, and nothing here writes to them.

mod lm_studio;
mod ollama;
#[cfg(test)]
mod tests;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::locate::{HubModel, Location};
use crate::Result;

/// Where the service that Ollama's installer sets up on Linux keeps its models.
const OLLAMA_SERVICE: &str = "/usr/share/ollama/.ollama/models";

pub(super) struct Stores {
    ollama: Vec<PathBuf>,
    lm_studio: PathBuf,
}

impl Stores {
    pub(super) fn from_environment() -> Self {
        let service = cfg!(target_os = "linux").then_some(Path::new(OLLAMA_SERVICE));
        Self::new(&env::home_dir().unwrap_or_else(env::temp_dir), env::var_os("OLLAMA_MODELS"), service)
    }

    fn new(home: &Path, ollama_models: Option<OsString>, service: Option<&Path>) -> Self {
        let ollama = match ollama_models.filter(|folder| !folder.is_empty()) {
            Some(folder) => vec![folder.into()],
            None => [home.join(".ollama").join("models")].into_iter().chain(service.map(Into::into)).collect(),
        };
        Self { ollama, lm_studio: lm_studio::models_folder(home) }
    }

    /// A model that Ollama knows by this name.
    pub(super) fn in_ollama(&self, name: &str) -> Result<Option<Location>> {
        for store in &self.ollama {
            if let Some(blob) = ollama::find(store, name)? {
                return Ok(Some(Location::Gguf(blob)));
            }
        }
        Ok(None)
    }

    /// LM Studio's copy of a model on the hub.
    pub(super) fn in_lm_studio(&self, model: &HubModel) -> Option<Location> {
        lm_studio::find(&self.lm_studio, model)
    }

    /// Those that can run, by their names there.
    pub(super) fn ollama_models(&self) -> Vec<(String, Location)> {
        let mut names: Vec<_> = self.ollama.iter().flat_map(|store| ollama::names(store)).collect();
        names.sort();
        names.dedup();
        names.into_iter().filter_map(|name| Some((name.clone(), self.in_ollama(&name).ok()??))).collect()
    }

    /// Each repository, by itself and with each of its GGUF files.
    pub(super) fn lm_studio_models(&self) -> Vec<HubModel> {
        lm_studio::models(&self.lm_studio)
    }
}
