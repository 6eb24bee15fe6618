//! One repository on the hub.

use std::error::Error as _;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, iter, thread};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use super::Hub;
use super::cache::is_commit;
use crate::format::locate::{HubModel, Progress};
use crate::{Error, Result};

/// The client has no time limits, and a network that drops packets would hold it for many minutes.
const LISTING_TIMEOUT: Duration = Duration::from_secs(30);
const RETRIES: usize = 3;

pub(super) struct Remote {
    repository: HFRepositorySync<RepoTypeModel>,
    /// `org/repo`.
    id: String,
}

impl Remote {
    pub(super) fn new(hub: &Hub, model: &HubModel) -> Result<Self> {
        let id = format!("{}/{}", model.owner, model.name);
        let mut builder = HFClient::builder().cache_dir(&hub.cache).endpoint(&hub.endpoint).retry_max_attempts(RETRIES);
        if let Some(token) = &hub.token {
            builder = builder.token(token);
        }
        let client = builder.build_sync().map_err(|error| explain(&id, &error))?;
        Ok(Self { repository: client.model(&model.owner, &model.name), id })
    }

    /// The newest commit, and its files.
    pub(super) fn list(&self) -> Result<(String, Vec<String>)> {
        let failed = |cause: &str| Error::Download(format!("cannot download {}: {cause}", self.id));
        let (sender, receiver) = mpsc::channel();
        let repository = self.repository.clone();
        thread::spawn(move || sender.send(repository.info().send()).is_ok());
        let info = receiver
            .recv_timeout(LISTING_TIMEOUT)
            .map_err(|_| failed("the hub does not answer; check the network and HF_ENDPOINT"))?
            .map_err(|error| explain(&self.id, &error))?;
        let commit = info.sha.filter(|sha| is_commit(sha)).ok_or_else(|| failed("the hub named no commit"))?;
        Ok((commit, info.siblings.into_iter().flatten().map(|file| file.rfilename).collect()))
    }

    /// Puts `file` into the snapshot of `commit`, unless it is there.
    pub(super) fn download(&self, commit: &str, file: &str, progress: &Progress) -> Result<()> {
        let reporter = Arc::new(Reporter { file: file.into(), size: AtomicU64::new(0), progress: progress.clone() });
        let path = loop {
            match self.repository.download_file().filename(file).revision(commit).progress(reporter.clone()).send() {
                Err(HFError::CacheLockTimeout { .. }) => log::warn!("waiting for another download of {file}"),
                result => break result.map_err(|error| explain(&self.id, &error))?,
            }
        };
        // The client caches whatever body it is sent, even an error page.
        let expected = reporter.size.load(Ordering::Relaxed);
        let size = path.metadata().map_err(|error| Error::io(&path, error))?.len();
        if expected != 0 && size != expected {
            for path in fs::canonicalize(&path).into_iter().chain([path]) {
                // Where the cache holds copies and not links, the two are one file.
                let _ = fs::remove_file(path);
            }
            let id = &self.id;
            return Err(Error::Download(format!("{file} of {id} came with {size} bytes, not {expected}: try again")));
        }
        Ok(())
    }
}

struct Reporter {
    file: String,
    /// Zero until a download starts.
    size: AtomicU64,
    progress: Progress,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let done = match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.size.store(*total_bytes, Ordering::Relaxed);
                0
            }
            DownloadEvent::Progress { files } if files.is_empty() => return,
            DownloadEvent::Progress { files } => files[0].bytes_completed,
            DownloadEvent::AggregateProgress { bytes_completed, .. } => *bytes_completed,
            DownloadEvent::Complete => u64::MAX,
        };
        let size = self.size.load(Ordering::Relaxed);
        if size != 0 {
            (self.progress)(&self.file, done.min(size), size);
        }
    }
}

fn explain(id: &str, error: &HFError) -> Error {
    let not_found = || {
        format!("{id} is neither a path here nor a model on the hub: check the name, or set HF_TOKEN if it is private")
    };
    Error::Download(match error {
        HFError::AuthRequired { context } | HFError::Forbidden { context }
            if context.error_code.as_deref() == Some("GatedRepo") =>
        {
            format!("{id} is gated: accept its terms at https://huggingface.co/{id}, then set HF_TOKEN to your token")
        }
        // The hub gives strangers the same answer for a private repository as for none.
        HFError::AuthRequired { .. } | HFError::RepoNotFound { .. } => not_found(),
        HFError::Forbidden { .. } => format!("access to {id} was refused; check the name and HF_TOKEN ({error})"),
        HFError::Request { source, .. } => {
            let cause = iter::successors(source.source(), |cause| (*cause).source()).last();
            let cause = cause.map_or_else(|| source.to_string(), ToString::to_string);
            format!("cannot download {id} ({cause}): check the network and HF_ENDPOINT, or give the path of a copy")
        }
        HFError::Url(cause) => format!("cannot download {id}: HF_ENDPOINT is not a URL ({cause})"),
        HFError::Io(cause) => format!("cannot store {id} ({cause}): free some space, or set HF_HOME to another folder"),
        _ => format!("cannot download {id}: {error}"),
    })
}
