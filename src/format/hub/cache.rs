//! One repository in the Hugging Face cache, read without the network.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::{io, thread};

use super::GLANCE;
use crate::format::choice::files_under;
use crate::format::json;
use crate::format::locate::HubModel;
use crate::{Cancel, Error, Result};

/// Where a blob came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// The blob was fetched just now, so nothing refers to it yet.
    Downloaded,
    /// The blob was in the cache, where other snapshots may link to it.
    Found,
}

pub(super) struct CachedRepository {
    folder: PathBuf,
    locks: PathBuf,
}

impl CachedRepository {
    pub(super) fn new(cache: &Path, model: &HubModel) -> Self {
        let name = format!("models--{}--{}", model.owner, model.name);
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    /// Where a file's content lies, under the name that the hub gives it.
    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Keeps other clients from writing a blob, until the result is dropped. A `cancel` ends the wait, with no lock.
    pub(super) fn lock(&self, etag: &str, file: &str, cancel: &Cancel) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let lock = File::create(self.locks.join(format!("{etag}.lock")))?;
        // Some network file systems have no locks. The checksum still catches a clash.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            log::warn!("waiting for another download of {file}");
            while !cancel.is_cancelled() && matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
                thread::sleep(GLANCE);
            }
        }
        Ok(lock)
    }

    /// Makes a whole blob appear in a snapshot as `file`.
    pub(super) fn link(&self, commit: &str, file: &str, etag: &str, origin: Origin) -> io::Result<()> {
        let path = self.snapshot(commit).join(file);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        if path.is_symlink() {
            fs::remove_file(&path)?;
        }
        #[cfg(unix)]
        if std::os::unix::fs::symlink(format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1)), &path)
            .is_ok()
        {
            return Ok(());
        }
        place_without_symlink(&self.blob(etag), &path, origin)
    }

    /// The commit that `main` named when it was last fetched, by any program.
    fn commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs").join("main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// The commits of `main` that have a snapshot: the one that it names, and then the others, newest first.
    pub(super) fn commits(&self) -> Vec<String> {
        let main = self.commit();
        let mut others = Vec::new();
        for entry in fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten() {
            let Ok(commit) = entry.file_name().into_string() else { continue };
            // Another branch may hold another model, such as an early checkpoint.
            let may_be_main = self.was_main(&commit) || self.other_ref(&commit).is_none();
            if is_commit(&commit) && main.as_ref() != Some(&commit) && may_be_main {
                others.push((entry.metadata().and_then(|it| it.modified()).ok(), commit));
            }
        }
        others.sort();
        main.into_iter().chain(others.into_iter().rev().map(|(_, commit)| commit)).collect()
    }

    /// Whether `main` names `commit`, or did when Emberline fetched from it.
    pub(super) fn was_main(&self, commit: &str) -> bool {
        self.commit().as_deref() == Some(commit) || self.listing_path(commit).exists()
    }

    /// A tag or a branch other than `main` that names `commit`.
    pub(super) fn other_ref(&self, commit: &str) -> Option<String> {
        let refs = self.folder.join("refs");
        let names_it = |name: &str| fs::read_to_string(refs.join(name)).is_ok_and(|named| named.trim() == commit);
        files_under(&refs).into_iter().find(|name| name != "main" && names_it(name))
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// All the files that the hub has at `commit`. Without this, a chat template that was never
    /// fetched looks the same as one that does not exist.
    pub(super) fn listing(&self, commit: &str) -> Option<Vec<String>> {
        json::read(&self.listing_path(commit), usize::MAX).ok()
    }

    pub(super) fn files_present(&self, commit: &str) -> Vec<String> {
        files_under(&self.snapshot(commit))
    }

    /// Notes that `main` is `commit`, and which files it has.
    pub(super) fn record(&self, commit: &str, files: &[String]) -> Result<()> {
        write(&self.listing_path(commit), &serde_json::Value::from(files).to_string())?;
        if self.commit().as_deref() == Some(commit) { Ok(()) } else { write(&self.folder.join("refs/main"), commit) }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join(".emberline").join(format!("{commit}.json"))
    }
}

/// Puts a blob at `path` by a move, a hard link or a copy, for Windows and for file systems with no symbolic links.
fn place_without_symlink(blob: &Path, path: &Path, origin: Origin) -> io::Result<()> {
    match origin {
        Origin::Downloaded => fs::rename(blob, path),
        Origin::Found => fs::hard_link(blob, path).or_else(|_| copy_whole(blob, path)),
    }
}

/// The copy takes its name only once it is complete.
fn copy_whole(from: &Path, to: &Path) -> io::Result<()> {
    let unfinished = to.with_added_extension("incomplete");
    fs::copy(from, &unfinished)?;
    fs::rename(unfinished, to)
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn write(path: &Path, content: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).and_then(|()| fs::write(path, content)).map_err(|error| Error::io(path, error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_symbolic_links_a_blob_that_was_found_stays_where_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let [blob, linked, copied] = ["blob", "linked", "copied"].map(|name| folder.path().join(name));
        fs::write(&blob, "weights").unwrap();
        place_without_symlink(&blob, &linked, Origin::Found).unwrap();
        copy_whole(&blob, &copied).unwrap();
        assert_eq!([blob, linked, copied].map(|path| fs::read_to_string(path).unwrap()), ["weights"; 3]);
        assert_eq!(files_under(folder.path()).len(), 3);
    }
}
