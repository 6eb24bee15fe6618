//! Takes a model out of the cache, and leaves all that another model or another revision uses.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::Hub;
use super::cache::CachedRepository;
use crate::format::choice::{self, COUNTS, files_under, is_weights};
use crate::format::locate::{HubModel, Location, Needs};
use crate::{Error, Result};

/// The files that go. Nothing is deleted until it is carried out.
pub(crate) struct Removal {
    /// The snapshots' entries come before their blobs, so an interruption leaves no link to nothing.
    files: Vec<PathBuf>,
    repository: PathBuf,
    /// What it frees.
    pub bytes: u64,
}

impl Hub {
    /// `None` if the cache has nothing of the model. Its copies from earlier commits go too.
    pub(crate) fn removal(&self, model: &HubModel) -> Result<Option<Removal>> {
        let cached = CachedRepository::new(&self.cache, model);
        let (snapshots, blobs) = (cached.folder().join("snapshots"), cached.folder().join("blobs"));
        let mut entries = own_entries(&cached, model)?;
        let all: Vec<_> = files_under(&snapshots).iter().map(|file| snapshots.join(file)).collect();
        let keeps_weights = all.iter().any(|file| !entries.contains(file) && is_weights(&file.to_string_lossy()));
        if keeps_weights {
            // A repository's quants share their firing counts.
            entries.retain(|file| !file.parent().is_some_and(|folder| folder.ends_with(COUNTS)));
        }
        let blob_of = |entry: &PathBuf| Some(blobs.join(fs::read_link(entry).ok()?.file_name()?));
        let kept: BTreeSet<_> = all.iter().filter(|file| !entries.contains(*file)).filter_map(blob_of).collect();
        let mut freed: BTreeSet<_> = entries.iter().filter_map(blob_of).filter(|blob| !kept.contains(blob)).collect();
        if !keeps_weights {
            let unfinished = files_under(&blobs).into_iter().filter(|blob| blob.ends_with(".incomplete"));
            freed.extend(unfinished.map(|blob| blobs.join(blob)));
        }

        let files: Vec<_> = entries.into_iter().chain(freed).filter(|file| file.symlink_metadata().is_ok()).collect();
        let sizes = files.iter().filter_map(|file| file.symlink_metadata().ok()).filter(|it| it.is_file());
        let bytes = sizes.map(|file| file.len()).sum();
        Ok((!files.is_empty()).then(|| Removal { files, repository: cached.folder().into(), bytes }))
    }
}

/// The model's files in the snapshots of `main`. The newest copy settles which file a name means.
fn own_entries(cached: &CachedRepository, model: &HubModel) -> Result<BTreeSet<PathBuf>> {
    let (entries, mut model, mut refusal) = (RefCell::new(BTreeSet::new()), model.clone(), None);
    for commit in cached.commits() {
        let (snapshot, files) = (cached.snapshot(&commit), cached.files_present(&commit));
        let own = RefCell::new(Vec::new());
        let note = |file: &str| {
            own.borrow_mut().extend(files.iter().filter(|present| *present == file).map(|file| snapshot.join(file)));
            Ok(())
        };
        match choice::gather(&model, Needs::Everything, &files, &snapshot, note, |_| Ok(())) {
            Ok(location) => {
                entries.borrow_mut().extend(own.take());
                if let Location::Gguf(path) = location {
                    model.quant = path.file_name().map(|name| name.to_string_lossy().into());
                }
            }
            Err(error) if files.iter().any(|file| is_weights(file)) => refusal = refusal.or(Some(error)),
            Err(_) => {}
        }
    }
    let entries = entries.take();
    refusal.filter(|_| entries.is_empty()).map_or(Ok(entries), Err)
}

impl Removal {
    pub(crate) fn carry_out(self) -> Result<()> {
        for file in &self.files {
            fs::remove_file(file).map_err(|error| Error::io(file, error))?;
        }
        // What is left then is only the cache's own notes.
        let is_empty = |folder: &Path| files_under(folder).is_empty();
        if is_empty(&self.repository.join("snapshots")) && is_empty(&self.repository.join("blobs")) {
            fs::remove_dir_all(&self.repository).map_err(|error| Error::io(&self.repository, error))?;
        }
        Ok(())
    }
}
