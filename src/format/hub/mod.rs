//! Models from the Hugging Face hub, through the cache that its other clients share.
//!
//! A model whose files are all cached is used as it is, without asking the hub for a newer commit.

mod cache;
mod choice;
mod download;
#[cfg(test)]
mod mock;
mod remote;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, panic, thread};

use self::cache::CachedRepository;
use self::remote::Remote;
use super::locate::{HubModel, Location, Needs, Progress};
use crate::{Cancel, Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// How often a wait looks whether it has been cancelled.
const GLANCE: Duration = Duration::from_millis(50);

pub(super) struct Hub {
    cache: PathBuf,
    offline: bool,
    endpoint: String,
    token: Option<String>,
    /// The longest wait for a connection, or for its next bytes.
    timeout: Duration,
    cancel: Cancel,
}

impl Hub {
    pub(super) fn from_environment(cancel: &Cancel) -> Self {
        let home = env::home_dir().unwrap_or_else(env::temp_dir);
        Self { cancel: cancel.clone(), ..Self::from_variables(&home, |name| env::var_os(name)) }
    }

    /// The variables are those of `huggingface_hub`.
    fn from_variables(home: &Path, variable: impl Fn(&str) -> Option<OsString>) -> Self {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name: &str| Some(variable(name)?.to_str()?.trim().to_owned());
        let path = |name: &str| {
            let path = PathBuf::from(variable(name)?);
            Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home.join(rest)))
        };
        let base = path("HF_HOME").unwrap_or(path("XDG_CACHE_HOME").unwrap_or(home.join(".cache")).join("huggingface"));
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|it| it.parse().ok()).filter(|&it: &f64| it > 0.0);
        let is_on = |value: String| ["1", "true", "yes", "on"].contains(&value.to_ascii_lowercase().as_str());
        // `hf auth login` saves it.
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").unwrap_or(base.join("token"));
            let is_allowed = !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on);
            is_allowed.then(|| Some(fs::read_to_string(file).ok()?.trim().to_owned()))?
        };
        Self {
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or(base.join("hub")),
            offline: text("HF_HUB_OFFLINE").is_some_and(is_on),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            token: text("HF_TOKEN").or_else(saved_token).filter(|token| !token.is_empty()),
            timeout: seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).unwrap_or(DEFAULT_TIMEOUT),
            cancel: Cancel::new(),
        }
    }

    pub(super) fn fetch(&self, model: &HubModel, needs: Needs, progress: &Progress) -> Result<Location> {
        // The client has a runtime, which cannot run on a thread of the caller's runtime.
        thread::scope(|scope| scope.spawn(|| self.fetch_here(model, needs, progress)).join())
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    fn fetch_here(&self, model: &HubModel, needs: Needs, progress: &Progress) -> Result<Location> {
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
            Err(Error::Cancelled) => return Err(Error::Cancelled),
            // Another program's download has no listing, so what it fetched has to be trusted.
            Err(error) => {
                let unlisted = old_commit.filter(|_| old_files.is_none());
                return unlisted.and_then(|commit| from_cache(&commit, &cached.files_present(&commit))).ok_or(error);
            }
        };
        let download = |file: &str| download::download(&remote, &cached, &commit, file, progress);
        let location = choice::gather(model, needs, &files, &cached.snapshot(&commit), download)?;
        // A cache that is read-only but complete still serves.
        if let Err(error) = cached.record(&commit, &files) {
            log::warn!("the next start will ask the hub about {id} again: {error}");
        }
        Ok(location)
    }
}
