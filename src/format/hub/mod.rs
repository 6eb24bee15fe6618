//! Models from the Hugging Face hub, through the cache that its other clients share.
//!
//! A model whose files are all cached is used as it is, without asking the hub for a newer commit.

mod cache;
mod download;
mod look;
#[cfg(test)]
mod mock;
mod preview;
mod refusal;
mod remote;
#[cfg(feature = "cli")]
mod removal;
mod shared_header;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, panic, thread};

use self::cache::CachedRepository;
use self::preview::Previewer;
use self::remote::Remote;
use super::choice::{self, Weights};
use super::locate::{Check, HubModel, Location, Needs, Progress};
use crate::{Cancel, Error, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// How often a wait looks whether it has been cancelled.
const GLANCE: Duration = Duration::from_millis(50);

pub(crate) struct Hub {
    cache: PathBuf,
    offline: bool,
    endpoint: String,
    token: Option<Token>,
    /// The longest wait for a connection, or for its next bytes.
    timeout: Duration,
    cancel: Cancel,
}

struct Token {
    secret: String,
    /// The file that `hf auth login` saved it in, unless it is from `HF_TOKEN`.
    file: Option<PathBuf>,
}

impl Token {
    /// Where the user will find it.
    fn source(&self) -> String {
        self.file.as_ref().map_or_else(|| "HF_TOKEN".into(), |file| file.display().to_string())
    }

    /// What to do once the hub refuses it.
    fn remedy(&self) -> &'static str {
        if self.file.is_some() { "log in again with `hf auth login`" } else { "set HF_TOKEN to a new one" }
    }
}

impl Hub {
    pub(crate) fn from_environment(cancel: &Cancel) -> Self {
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
            let secret = is_allowed.then(|| fs::read_to_string(&file).ok())??;
            Some(Token { secret: secret.trim().to_owned(), file: Some(file) })
        };
        let token = text("HF_TOKEN").map(|secret| Token { secret, file: None }).or_else(saved_token);
        Self {
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or(base.join("hub")),
            offline: text("HF_HUB_OFFLINE").is_some_and(is_on),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into()),
            token: token.filter(|token| !token.secret.is_empty()),
            timeout: seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).unwrap_or(DEFAULT_TIMEOUT),
            cancel: Cancel::new(),
        }
    }

    /// `check` sees a model before its weights are downloaded.
    pub(super) fn fetch(
        &self,
        model: &HubModel,
        needs: Needs,
        check: Option<Check>,
        progress: &Progress,
    ) -> Result<Location> {
        on_own_thread(|| match self.cached_or_listed(model, needs)? {
            Reach::Cached(location) => Ok(location),
            Reach::Listed(listed) => self.download(model, &listed, needs, check, progress),
        })
    }

    /// As `fetch`, for the newest commit whatever is cached. Files that it has not changed are not downloaded again.
    #[cfg(feature = "cli")]
    pub(crate) fn pull(&self, model: &HubModel, check: Option<Check>, progress: &Progress) -> Result<Location> {
        on_own_thread(|| {
            self.download(model, &self.list(model, remote::LONGEST_WAIT)?, Needs::Everything, check, progress)
        })
    }

    /// Each repository in the cache, by itself and with each of its GGUF files. Their files may not all be there.
    #[cfg(feature = "cli")]
    pub(super) fn cached_models(&self) -> impl Iterator<Item = HubModel> {
        let folders = fs::read_dir(&self.cache).into_iter().flatten().flatten();
        let mut folders: Vec<_> = folders.filter_map(|folder| folder.file_name().into_string().ok()).collect();
        folders.sort();
        let ids = folders.into_iter().filter_map(|folder| super::locate::repository_of_folder(&folder));
        ids.filter_map(|id| HubModel::parse(&id)).flat_map(|repository| self.names_in(&repository))
    }

    /// A `repository` by itself, and with each of its GGUF files in the cache.
    #[cfg(feature = "cli")]
    fn names_in(&self, repository: &HubModel) -> Vec<HubModel> {
        let cached = CachedRepository::new(&self.cache, repository);
        let mut files: Vec<_> = cached.commits().iter().flat_map(|commit| cached.files_present(commit)).collect();
        files.sort();
        let quants = choice::gguf_models(&files).into_iter().map(|file| file.rsplit('/').next());
        let with_quant = |quant: Option<&str>| HubModel { quant: quant.map(Into::into), ..repository.clone() };
        [None].into_iter().chain(quants).map(with_quant).collect()
    }

    /// Where a model lies, if all its files are in the cache.
    pub(crate) fn find_cached(&self, model: &HubModel) -> Option<Location> {
        self.in_cache(model, Needs::Everything).map(|(location, _)| location)
    }

    /// The newest copy in the cache, and whether it is known to be whole. Another program's download has no listing.
    fn in_cache(&self, model: &HubModel, needs: Needs) -> Option<(Location, bool)> {
        let cached = CachedRepository::new(&self.cache, model);
        cached.commits().iter().find_map(|commit| {
            let listing = cached.listing(commit);
            let is_listed = listing.is_some();
            let files = listing.unwrap_or_else(|| cached.files_present(commit));
            Some((choice::find(model, needs, &files, &cached.snapshot(commit)).ok()?, is_listed))
        })
    }

    /// What another program fetched is trusted only if the hub cannot be asked.
    fn cached_or_listed(&self, model: &HubModel, needs: Needs) -> Result<Reach<'_>> {
        let unlisted = match self.in_cache(model, needs) {
            Some((location, true)) => return Ok(Reach::Cached(location)),
            other => other.map(|(location, _)| location),
        };
        match self.list(model, if unlisted.is_some() { Duration::ZERO } else { remote::LONGEST_WAIT }) {
            Ok(listed) => Ok(Reach::Listed(Box::new(listed))),
            Err(Error::Cancelled) => Err(Error::Cancelled),
            Err(error) => unlisted.map(Reach::Cached).ok_or(error),
        }
    }

    fn list(&self, model: &HubModel, patience: Duration) -> Result<Listed<'_>> {
        if self.offline {
            let (id, cache) = (format!("{}/{}", model.owner, model.name), self.cache.display());
            return Err(Error::Download(format!("{id} is not wholly in {cache}: unset HF_HUB_OFFLINE to download it")));
        }
        let (remote, cached) = (Remote::new(self, model)?, CachedRepository::new(&self.cache, model));
        let (commit, files) = remote.list(patience)?;
        Ok(Listed { remote, snapshot: cached.snapshot(&commit), cached, commit, files })
    }

    fn download(
        &self,
        model: &HubModel,
        listed: &Listed,
        needs: Needs,
        check: Option<Check>,
        progress: &Progress,
    ) -> Result<Location> {
        let Listed { remote, cached, commit, files, snapshot } = listed;
        let is_new = Cell::new(false);
        let approve = |weights: Weights| {
            let (Weights::Gguf(parts) | Weights::Safetensors(parts)) = weights;
            if parts.iter().all(|part| snapshot.join(part).exists()) {
                return Ok(());
            }
            if let Some(check) = check {
                Previewer::new(listed).read(weights, needs, &|preview| check(preview, needs))?;
            }
            is_new.set(true);
            download::check_room(listed, parts)
        };
        let obtain = |file: &str| download::download(remote, cached, commit, file, progress);
        let (location, id) = (choice::gather(model, needs, files, snapshot, obtain, approve)?, remote.id());
        if let Location::Gguf(path) = &location
            && is_new.get()
            && needs == Needs::Everything
            && let Some(head) =
                choice::mtp_heads_for(&path.file_name().unwrap_or_default().to_string_lossy(), files).first()
        {
            // The model runs without its MTP head.
            match obtain(head) {
                Err(Error::Cancelled) => return Err(Error::Cancelled),
                Err(error) => log::warn!("{id} came without its MTP head: {error}"),
                Ok(()) => {}
            }
        }
        if let Some(token) = remote.refused_token() {
            log::warn!("the hub refuses your token in {}, so {id} came without it: {}", token.source(), token.remedy());
        }
        // A cache that is read-only but complete still serves.
        if let Err(error) = cached.record(commit, files) {
            log::warn!("the next start will ask the hub about {id} again: {error}");
        }
        Ok(location)
    }
}

/// A repository at its newest commit, on the hub and in the cache.
struct Listed<'a> {
    remote: Remote<'a>,
    cached: CachedRepository,
    commit: String,
    files: Vec<String>,
    snapshot: PathBuf,
}

/// How a model can be had.
enum Reach<'a> {
    Cached(Location),
    Listed(Box<Listed<'a>>),
}

/// The client has a runtime, which cannot run on a thread of the caller's runtime.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
}
