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
    /// Its quant is the whole name of its file, if it is a GGUF model.
    pub model: HubModel,
    /// The snapshots' entries come before their blobs, so an interruption leaves no link to nothing.
    files: Vec<PathBuf>,
    repository: PathBuf,
    /// What it frees.
    pub bytes: u64,
}

impl Hub {
    /// `None` if the cache has nothing of the model. The name means what it means to a run, and that model's copies from
    /// earlier commits go too. A repository that holds no whole model loses what is left of its downloads.
    pub(crate) fn removal(&self, name: &HubModel) -> Result<Option<Removal>> {
        let cached = CachedRepository::new(&self.cache, name);
        let (snapshots, blobs) = (cached.folder().join("snapshots"), cached.folder().join("blobs"));
        let (model, mut entries) = match self.find_cached(name) {
            Some(location) => {
                let model = HubModel { quant: gguf_name(&location), ..name.clone() };
                let entries = own_entries(&cached, &model, &location)?;
                (model, entries)
            }
            None if name.quant.is_some() => return Ok(None),
            None => (name.clone(), self.leftovers(&cached, name)?),
        };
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
        Ok((!files.is_empty()).then(|| Removal { model, files, repository: cached.folder().into(), bytes }))
    }

    /// The files of a `repository` whose own name finds no model. It fails if a longer name would find one.
    fn leftovers(&self, cached: &CachedRepository, repository: &HubModel) -> Result<BTreeSet<PathBuf>> {
        let whole = self.names_in(repository).into_iter().filter(|model| self.find_cached(model).is_some());
        let whole: BTreeSet<_> = whole.map(|model| model.to_string()).collect();
        if !whole.is_empty() {
            let choices = Vec::from_iter(whole).join(", ");
            return Err(Error::Download(format!("{repository} may mean several models: name one of {choices}")));
        }
        let mut entries = BTreeSet::new();
        for commit in cached.commits().iter().filter(|commit| cached.other_ref(commit).is_none()) {
            entries.extend(cached.files_present(commit).iter().map(|file| cached.snapshot(commit).join(file)));
        }
        Ok(entries)
    }
}

fn gguf_name(location: &Location) -> Option<String> {
    let Location::Gguf(path) = location else { return None };
    Some(path.file_name()?.to_string_lossy().into())
}

/// The files of the `model` at `location`, and those of its copies in the other snapshots that `main` has named.
fn own_entries(cached: &CachedRepository, model: &HubModel, location: &Location) -> Result<BTreeSet<PathBuf>> {
    let mut entries = BTreeSet::new();
    for commit in cached.commits() {
        let (snapshot, files) = (cached.snapshot(&commit), cached.files_present(&commit));
        let is_in_use = location.path().starts_with(&snapshot);
        match cached.other_ref(&commit) {
            Some(revision) if is_in_use => {
                let reason = format!("{model} is also the revision {revision}, which another program has fetched");
                return Err(Error::Download(format!("{reason}: remove it with `hf cache rm`")));
            }
            None if is_in_use || cached.was_main(&commit) => {}
            _ => continue,
        }
        let own = RefCell::new(Vec::new());
        let note = |file: &str| {
            own.borrow_mut().push(snapshot.join(file));
            Ok(())
        };
        let copy = choice::gather(model, Needs::Everything, &files, &snapshot, note, |_| Ok(()));
        if copy.is_ok_and(|copy| gguf_name(&copy) == model.quant) {
            let mut own = own.take();
            // An MTP head serves all of a repository's quants, so it goes with the last.
            if choice::gguf_models(&files).len() == 1 {
                let heads = choice::mtp_heads_for(model.quant.as_deref().unwrap_or_default(), &files);
                own.extend(heads.into_iter().map(|head| snapshot.join(head)));
            }
            entries.extend(own);
        }
    }
    Ok(entries)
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
