//! A model's files, read by position.
//!
//! No file is mapped, because the system kills a process that reads a mapping whose file has become shorter.

mod gather;
mod handles;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use memmap2::MmapMut;

pub(crate) use self::gather::{Gatherer, Wanted};
pub(crate) use self::handles::Handles;
use crate::error::Size;
use crate::{Error, Result};

/// The bytes that the system is asked to fetch around a short read. Linux may ignore the end of a longer request.
const REGION_BYTES: usize = 128 << 10;

/// Reads a range of a file that may be here or on a server.
pub(crate) type ReadRange<'a> = &'a dyn Fn(Range<usize>) -> Result<Vec<u8>>;

/// The bytes of a whole file, shared by every tensor that lies in it.
#[derive(Debug)]
pub(crate) struct ModelFile(Contents);

#[derive(Debug)]
enum Contents {
    Disk(DiskFile),
    /// Weights that were computed here.
    Memory(MmapMut),
    /// A file that is yet to be downloaded, of which only the length and the header are known.
    #[cfg(feature = "hub")]
    Absent {
        length: usize,
    },
}

#[derive(Debug)]
struct DiskFile {
    handle: File,
    path: PathBuf,
    /// The length in bytes and the time of the last write, when the file was opened.
    length: usize,
    modified: Option<SystemTime>,
    /// For each region of `REGION_BYTES`, whether the system has been asked to fetch it.
    prefetched: Vec<AtomicBool>,
}

impl ModelFile {
    /// Opens a file, refusing what a failed download leaves in its place.
    pub(crate) fn open(path: &Path) -> Result<Arc<Self>> {
        // Asked before opening, because opening a named pipe would block.
        if !path.metadata().map_err(|error| Error::io(path, error))?.is_file() {
            return Err(Error::invalid_model(path, "this is not a regular file"));
        }
        if super::ollama::is_unfinished(path) {
            return Err(Error::invalid_model(path, "this download is not finished: run `ollama pull` again"));
        }
        let file = Self(Contents::Disk(DiskFile::open(path).map_err(|error| Error::io(path, error))?));
        match failed_download(&file.read(0..file.len().min(256))?) {
            Some(reason) => Err(Error::invalid_model(path, reason)),
            None => Ok(Arc::new(file)),
        }
    }

    pub(crate) fn in_memory(bytes: MmapMut) -> Arc<Self> {
        Arc::new(Self(Contents::Memory(bytes)))
    }

    /// Stands for a file whose header is read from elsewhere. Nothing may read it.
    #[cfg(feature = "hub")]
    pub(super) fn header_only(length: usize) -> Arc<Self> {
        Arc::new(Self(Contents::Absent { length }))
    }

    /// Whether the file's bytes can be read.
    pub(crate) fn is_present(&self) -> bool {
        matches!(self.0, Contents::Disk(_) | Contents::Memory(_))
    }

    /// The length in bytes, when the file was opened.
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Contents::Disk(file) => file.length,
            Contents::Memory(bytes) => bytes.len(),
            #[cfg(feature = "hub")]
            Contents::Absent { length } => *length,
        }
    }

    /// Stops Linux from reading ahead, which would fetch the neighbours of each expert.
    pub(crate) fn expect_scattered_reads(&self) {
        if let Contents::Disk(file) = &self.0 {
            stop_reading_ahead(&file.handle);
        }
    }

    /// Has the system start to fetch a range that will soon be read, if it can be asked to.
    pub(crate) fn prefetch(&self, range: Range<usize>) {
        if let Contents::Disk(file) = &self.0
            && let Err(error) = prefetch(&file.handle, range.start as u64, range.len() as u64)
        {
            log::trace!("a range of the file is not fetched ahead: {error}");
        }
    }

    /// Fills `out` with the bytes from `offset` on. It is an error if the file has changed since it was opened.
    pub(crate) fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        match &self.0 {
            Contents::Disk(file) => file.read_at(&file.handle, offset, out),
            Contents::Memory(bytes) => {
                out.copy_from_slice(&bytes[offset..][..out.len()]);
                Ok(())
            }
            #[cfg(feature = "hub")]
            Contents::Absent { .. } => unreachable!("a file is read only once it is downloaded"),
        }
    }

    /// As [`Self::read_at`], into a new vector.
    pub(crate) fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        self.read_at(range.start, &mut bytes)?;
        Ok(bytes)
    }
}

/// Reads the whole of a file that goes with a model, such as its `config.json`.
pub(crate) fn read_small(path: &Path, most_bytes: usize) -> Result<Vec<u8>> {
    let file = ModelFile::open(path)?;
    if file.len() > most_bytes {
        let reason = format!("it is over {}, which no such file is: fetch it again", Size(most_bytes as u64));
        return Err(Error::invalid_model(path, reason));
    }
    file.read(0..file.len())
}

impl DiskFile {
    fn open(path: &Path) -> io::Result<Self> {
        let handle = File::open(path)?;
        let metadata = handle.metadata()?;
        let length = usize::try_from(metadata.len()).map_err(|_| ErrorKind::FileTooLarge)?;
        let prefetched = (0..length.div_ceil(REGION_BYTES)).map(|_| AtomicBool::new(false)).collect();
        Ok(Self { handle, path: path.to_owned(), length, modified: metadata.modified().ok(), prefetched })
    }

    fn read_at(&self, handle: &File, offset: usize, out: &mut [u8]) -> Result<()> {
        self.fill(handle, offset, out)?;
        self.check_unchanged(handle)
    }

    /// Fills `out` through one of this file's handles. The bytes count only once `check_unchanged` has passed.
    fn fill(&self, handle: &File, offset: usize, out: &mut [u8]) -> Result<()> {
        let mut done = 0;
        while done < out.len() {
            match read_some(handle, &mut out[done..], (offset + done) as u64) {
                Ok(0) => return Err(self.changed("became shorter")),
                Ok(bytes) => done += bytes,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::io(&self.path, error)),
            }
        }
        Ok(())
    }

    /// Comes after a read, since a write moves the file's time before it moves any byte.
    fn check_unchanged(&self, handle: &File) -> Result<()> {
        let now = handle.metadata().map_err(|error| Error::io(&self.path, error))?;
        if now.len() < self.length as u64 {
            Err(self.changed("became shorter"))
        } else if now.modified().ok() != self.modified {
            Err(self.changed("was written to"))
        } else {
            Ok(())
        }
    }

    fn changed(&self, change: &'static str) -> Error {
        Error::FileChanged { path: self.path.clone(), change }
    }

    /// Has the system fetch the regions around `range`, once each. A load soon wants the neighbouring rows too, and
    /// a disk that is asked for each row by itself is many times slower.
    fn prefetch_around(&self, range: Range<usize>) {
        for region in range.start / REGION_BYTES..range.end.div_ceil(REGION_BYTES) {
            if !self.prefetched[region].load(Ordering::Relaxed) {
                self.prefetched[region].store(true, Ordering::Relaxed);
                if let Err(error) = prefetch(&self.handle, (region * REGION_BYTES) as u64, REGION_BYTES as u64) {
                    log::trace!("a region of the file is not fetched ahead: {error}");
                }
            }
        }
    }
}

/// Stops Linux from reading ahead of this handle. Other handles on the file are not affected.
fn stop_reading_ahead(_handle: &File) {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    if let Err(error) = rustix::fs::fadvise(_handle, 0, None, rustix::fs::Advice::Random) {
        log::debug!("the file is still read ahead: {error}");
    }
}

/// Many threads may call it at once.
fn read_some(file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    cfg_select! {
        windows => { std::os::windows::fs::FileExt::seek_read(file, out, offset) }
        _ => { std::os::unix::fs::FileExt::read_at(file, out, offset) }
    }
}

/// Starts to fetch some of a file into the page cache, on the systems that can be asked to.
fn prefetch(file: &File, offset: u64, bytes: u64) -> io::Result<()> {
    cfg_select! {
        any(target_os = "linux", target_os = "android") => {
            Ok(rustix::fs::fadvise(file, offset, std::num::NonZero::new(bytes), rustix::fs::Advice::WillNeed)?)
        }
        target_vendor = "apple" => { Ok(rustix::fs::fcntl_rdadvise(file, offset, bytes)?) }
        _ => {
            let _ = (file, offset, bytes);
            Ok(())
        }
    }
}

/// Says what a file is, from its first bytes, if it is what a failed download leaves.
fn failed_download(bytes: &[u8]) -> Option<&'static str> {
    let start = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes).trim_ascii_start().to_ascii_lowercase();
    if bytes.is_empty() {
        Some("the file is empty: download it again")
    } else if start.starts_with(b"version https://git-lfs") {
        Some("this is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository")
    } else if ["<!doctype html", "<html", "<head", "<?xml"].iter().any(|tag| start.starts_with(tag.as_bytes())) {
        Some("this is a web page, not a model: download the file itself (a /resolve/ link, not a /blob/ link)")
    } else {
        None
    }
}
