//! Models from the Hugging Face hub, through the cache that its other clients share.
//!
//! A model whose files are all cached is used as it is, without asking the hub for a newer commit.

mod cache;
mod choice;
#[cfg(test)]
mod mock;
mod remote;
#[cfg(test)]
mod tests;

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use self::cache::CachedRepository;
use self::remote::Remote;
use super::locate::{HubModel, Location, Needs, Progress};
use crate::{Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// The variables that can place the cache, first to last, and the path from each to it.
const CACHE_VARIABLES: [(&str, &[&str]); 4] = [
    ("HF_HUB_CACHE", &[]),
    ("HUGGINGFACE_HUB_CACHE", &[]),
    ("HF_HOME", &["hub"]),
    ("XDG_CACHE_HOME", &["huggingface", "hub"]),
];

pub(super) struct Hub {
    cache: PathBuf,
    offline: bool,
    endpoint: String,
    /// `None` leaves it to the client, which reads the token that `hf auth login` saves.
    token: Option<String>,
}

impl Hub {
    pub(super) fn from_environment() -> Self {
        Self::from_variables(&env::home_dir().unwrap_or_else(env::temp_dir), |name| env::var_os(name))
    }

    /// Not left to the client, which takes an empty variable for a value and `~` for a folder's name,
    /// and knows the home folder only by `HOME`, which Windows does not set.
    fn from_variables(home: &Path, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name: &str| Some(variable(name)?.to_str()?.trim().to_owned());
        let (base, below) = CACHE_VARIABLES
            .into_iter()
            .find_map(|(name, below)| Some((PathBuf::from(variable(name)?), below)))
            .unwrap_or((home.into(), &[".cache", "huggingface", "hub"]));
        let mut cache = base.strip_prefix("~").map_or_else(|_| base.clone(), |rest| home.join(rest));
        cache.extend(below);
        let is_on = |value: String| ["1", "true", "yes", "on"].contains(&value.to_ascii_lowercase().as_str());
        Self {
            cache,
            offline: text("HF_HUB_OFFLINE").is_some_and(is_on),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            token: text("HF_TOKEN"),
        }
    }

    pub(super) fn fetch(&self, model: &HubModel, needs: Needs, progress: &Progress) -> Result<Location> {
        let id = format!("{}/{}", model.owner, model.name);
        let cached = CachedRepository::new(&self.cache, model);
        let from_cache = |commit: &str, files: &[String]| {
            let snapshot = cached.snapshot(commit);
            let obtain = |file: &str| {
                let path = snapshot.join(file);
                path.metadata().map(drop).map_err(|error| Error::io(&path, error))
            };
            choice::gather(model, needs, files, &snapshot, obtain).ok()
        };
        let old_commit = cached.commit();
        let old_files = old_commit.as_ref().and_then(|commit| cached.listing(commit));
        if let (Some(commit), Some(files)) = (&old_commit, &old_files)
            && let Some(location) = from_cache(commit, files)
        {
            return Ok(location);
        }

        let listed = if self.offline {
            let cache = self.cache.display();
            Err(Error::Download(format!("{id} is not wholly in {cache}: unset HF_HUB_OFFLINE to download it")))
        } else {
            Remote::new(self, model).and_then(|remote| Ok((remote.list()?, remote)))
        };
        let ((commit, files), remote) = match listed {
            Ok(listed) => listed,
            // Another program's download has no listing, so what it fetched has to be trusted.
            Err(error) => {
                let unlisted = old_commit.filter(|_| old_files.is_none());
                return unlisted.and_then(|commit| from_cache(&commit, &cached.files_present(&commit))).ok_or(error);
            }
        };
        let download = |file: &str| remote.download(&commit, file, progress);
        let location = choice::gather(model, needs, &files, &cached.snapshot(&commit), download)?;
        // A cache that is read-only but complete still serves.
        if let Err(error) = cached.record(&commit, &files) {
            log::warn!("the next start will ask the hub about {id} again: {error}");
        }
        Ok(location)
    }
}
