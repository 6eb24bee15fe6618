//! Reports on the slow steps of a model's life.

use std::sync::Arc;

use crate::format::locate;
use crate::{Cancel, Result};

/// How far a slow step has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(tag = "type", content = "data", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Progress<'a> {
    /// A file is being fetched from the hub.
    #[non_exhaustive]
    Download {
        /// Its name in the repository.
        file: &'a str,
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// The weights are being loaded.
    #[non_exhaustive]
    Load {
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// The model is reading a prompt.
    #[non_exhaustive]
    Prompt {
        /// Tokens so far.
        done: usize,
        /// Tokens to compute, which leaves out those already in the cache.
        total: usize,
    },
}

pub(crate) type OnProgress = Arc<dyn Fn(Progress<'_>) + Send + Sync>;

pub(crate) fn on_download(on_progress: &OnProgress) -> locate::Progress {
    let report = Arc::clone(on_progress);
    Arc::new(move |file, done, total| report(Progress::Download { file, done, total }))
}

pub(crate) fn on_load(on_progress: &OnProgress, cancel: &Cancel) -> impl Fn(u64, u64) -> Result<()> {
    move |done, total| {
        on_progress(Progress::Load { done, total });
        cancel.check()
    }
}
