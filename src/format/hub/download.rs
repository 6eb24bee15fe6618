//! One file into the cache. It grows under another name, so that a later run can resume it, and takes its own only
//! once its size and checksum are right.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::Listed;
use super::cache::{CachedRepository, Origin};
use super::remote::{Fault, FileFacts, Remote};
use crate::error::Size;
use crate::format::locate::Progress;
use crate::{Error, Result};

/// The hub's store refuses to send the largest files in one piece.
const BYTES_PER_REQUEST: u64 = 4 << 30;

/// Puts `file` into the snapshot of `commit`, unless it is there.
pub(super) fn download(
    remote: &Remote,
    cache: &CachedRepository,
    commit: &str,
    file: &str,
    progress: &Progress,
) -> Result<()> {
    let is_there = || cache.snapshot(commit).join(file).exists();
    if is_there() {
        return Ok(());
    }
    let facts = remote.persist(|| remote.describe(commit, file))?;
    let transfer = Transfer { remote, commit, file, facts: &facts, progress };
    let _lock = cache.lock(&facts.etag, file, remote.cancel()).map_err(|error| transfer.unstorable(error))?;
    remote.cancel().check()?;
    if is_there() {
        return Ok(());
    }
    let blob = cache.blob(&facts.etag);
    let origin = if blob.metadata().is_ok_and(|blob| blob.len() == facts.size) {
        Origin::Found
    } else {
        transfer.fetch(&blob)?;
        Origin::Downloaded
    };
    cache.link(commit, file, &facts.etag, origin).map_err(|error| transfer.unstorable(error))
}

/// Fails if the disk cannot hold what is still to come of these `files`.
pub(super) fn check_room(Listed { remote, cached, commit, snapshot, .. }: &Listed, files: &[String]) -> Result<()> {
    let mut needed = 0_u64;
    for file in files.iter().filter(|file| !snapshot.join(file).exists()) {
        let facts = remote.persist(|| remote.describe(commit, file))?;
        let blob = cached.blob(&facts.etag);
        let held = blob.metadata().or_else(|_| blob.with_extension("incomplete").metadata()).map_or(0, |it| it.len());
        needed = needed.saturating_add(facts.size.saturating_sub(held));
    }
    let folder = cached.folder().ancestors().find(|folder| folder.exists());
    match folder.and_then(|folder| Some((folder, fs4::available_space(folder).ok()?))) {
        Some((folder, free)) if free < needed => Err(remote.failure(&format!(
            "it needs {}, and {} has {} free: free some space, or set HF_HOME to another folder",
            Size(needed),
            folder.display(),
            Size(free)
        ))),
        _ => Ok(()),
    }
}

struct Transfer<'a> {
    remote: &'a Remote<'a>,
    commit: &'a str,
    file: &'a str,
    facts: &'a FileFacts,
    progress: &'a Progress,
}

impl Transfer<'_> {
    fn fetch(&self, blob: &Path) -> Result<()> {
        let unstorable = |error| self.unstorable(error);
        let path = blob.with_extension("incomplete");
        let mut partial = Partial::open(&path, self.facts).map_err(unstorable)?;
        // What an earlier run left may be wrong, and then the whole file is fetched once more.
        for _ in 0..1 + u8::from(partial.length > 0) {
            (self.progress)(self.file, partial.length, self.facts.size);
            while partial.length < self.facts.size {
                self.remote.persist(|| self.extend(&mut partial))?;
            }
            if partial.length == self.facts.size && partial.checksum.matches(&self.facts.etag) {
                partial.file.sync_all().map_err(unstorable)?;
                drop(partial);
                return fs::rename(&path, blob).map_err(unstorable);
            }
            partial.clear(self.facts).map_err(unstorable)?;
        }
        drop(partial);
        fs::remove_file(&path).map_err(unstorable)?;
        Err(self.remote.failure(&format!("{} came with the wrong size or checksum: try again", self.file)))
    }

    /// Makes one request, which succeeds if the file gets any longer.
    fn extend(&self, partial: &mut Partial) -> Result<(), Fault> {
        let unstorable = |error| Fault::Final(self.unstorable(error));
        let (before, size) = (partial.length, self.facts.size);
        let (start, response) =
            self.remote.open(self.commit, self.file, before..size.min(before + BYTES_PER_REQUEST))?;
        // A server that knows no ranges sends again what is already here.
        let mut repeated = before - start;
        let outcome = self.remote.read(response, &mut |bytes| {
            let skipped = repeated.min(bytes.len() as u64);
            repeated -= skipped;
            partial.append(&bytes[skipped as usize..]).map_err(unstorable)?;
            (self.progress)(self.file, partial.length.min(size), size);
            if partial.length > size { Err(self.cut_short()) } else { Ok(()) }
        });
        match outcome {
            Ok(()) | Err(Fault::Passing(_)) if partial.length > before => Ok(()),
            Ok(()) => Err(self.cut_short()),
            Err(fault) => Err(fault),
        }
    }

    fn cut_short(&self) -> Fault {
        Fault::Passing(self.remote.failure(&format!("{} is not the size that the hub gave: try again", self.file)))
    }

    fn unstorable(&self, error: io::Error) -> Error {
        let file = self.file;
        self.remote
            .failure(&format!("{file} cannot be stored ({error}): free some space, or set HF_HOME to another folder"))
    }
}

/// The start of a file, and the checksum of that much.
struct Partial {
    file: File,
    length: u64,
    checksum: Checksum,
}

impl Partial {
    fn open(path: &Path, facts: &FileFacts) -> io::Result<Self> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let (mut length, mut checksum) = (0, Checksum::new(facts));
        let mut reader = BufReader::with_capacity(1 << 20, &file);
        while let bytes @ [_, ..] = reader.fill_buf()? {
            let count = bytes.len();
            checksum.update(bytes);
            reader.consume(count);
            length += count as u64;
        }
        let mut partial = Self { file, length, checksum };
        if length > facts.size {
            partial.clear(facts)?;
        }
        Ok(partial)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.checksum.update(bytes);
        self.length += bytes.len() as u64;
        Ok(())
    }

    fn clear(&mut self, facts: &FileFacts) -> io::Result<()> {
        (self.length, self.checksum) = (0, Checksum::new(facts));
        self.file.set_len(0).and_then(|()| self.file.rewind())
    }
}

enum Checksum {
    Large(Sha256),
    Git(Sha1),
    /// A mirror may make ETags in a way of its own.
    Unknown,
}

impl Checksum {
    fn new(facts: &FileFacts) -> Self {
        match facts.etag.len() {
            _ if !facts.etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => Self::Unknown,
            64 => Self::Large(Sha256::new()),
            40 => Self::Git(Sha1::new_with_prefix(format!("blob {}\0", facts.size))),
            _ => Self::Unknown,
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Large(hash) => hash.update(bytes),
            Self::Git(hash) => hash.update(bytes),
            Self::Unknown => {}
        }
    }

    fn matches(&self, etag: &str) -> bool {
        match self {
            Self::Large(hash) => hex(&hash.clone().finalize()).eq_ignore_ascii_case(etag),
            Self::Git(hash) => hex(&hash.clone().finalize()).eq_ignore_ascii_case(etag),
            Self::Unknown => true,
        }
    }
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
