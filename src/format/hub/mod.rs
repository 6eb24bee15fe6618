//! Models from the Hugging Face hub, through the cache that its other clients share.
//!
//! A model whose files are all cached is used as it is, without asking the hub for a newer commit.

mod cache;
mod choice;
mod remote;

use std::env;
use std::path::PathBuf;

use self::cache::CachedRepository;
use self::remote::Remote;
use super::locate::{HubModel, Location, Needs, Progress};
use crate::{Error, Result};

pub(super) struct Hub {
    cache: PathBuf,
    offline: bool,
    /// `None` leaves it to the client, which reads `HF_ENDPOINT`.
    endpoint: Option<String>,
    /// `None` leaves it to the client, which reads `HF_TOKEN` and the token that `hf auth login` saves.
    token: Option<String>,
}

impl Hub {
    pub(super) fn from_environment() -> Self {
        let offline = env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "true", "yes", "on"].contains(&value.to_ascii_lowercase().as_str()));
        // The client knows the home folder only by `HOME`, which Windows does not set.
        let variables = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"];
        let cache = match env::home_dir() {
            Some(home) if variables.into_iter().all(|name| env::var_os(name).is_none()) => {
                home.join(".cache").join("huggingface").join("hub")
            }
            _ => hf_hub::resolve_cache_dir(),
        };
        Self { cache, offline, endpoint: None, token: None }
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
