//! One thread's own handles on a model's files. Threads that share a handle contend for it on Linux, and take turns at
//! it on Windows.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;

use super::{Contents, DiskFile, ModelFile, stop_reading_ahead};
use crate::Result;

/// The handles that a thread keeps for scattered reads. A model may have a hundred files, and a process may have as few
/// as 256 open.
const KEPT_FOR_SCATTERED_READS: usize = 4;

/// Handles on the files that a thread opened last. By default it keeps one, which the system reads ahead of.
#[derive(Default)]
pub(crate) struct Handles {
    /// The oldest comes first. For a file that could not be opened again, the handle that all threads share serves.
    kept: VecDeque<(Arc<ModelFile>, Option<File>)>,
    reads_are_scattered: bool,
}

impl Handles {
    /// Makes the handles of a disk reader, which returns to the same files with each token. The system does not read ahead.
    pub(crate) fn for_scattered_reads() -> Self {
        Self { kept: VecDeque::with_capacity(KEPT_FOR_SCATTERED_READS), reads_are_scattered: true }
    }

    /// As [`ModelFile::read_at`], through this thread's handle.
    pub(crate) fn read_at(&mut self, file: &Arc<ModelFile>, offset: usize, out: &mut [u8]) -> Result<()> {
        match &file.0 {
            Contents::Disk(disk) => disk.read_at(self.get(file, disk), offset, out),
            _ => file.read_at(offset, out),
        }
    }

    /// A handle on `file`, whose contents are `disk`.
    pub(super) fn get<'a>(&'a mut self, file: &Arc<ModelFile>, disk: &'a DiskFile) -> &'a File {
        let found = self.kept.iter().position(|(kept, _)| Arc::ptr_eq(kept, file));
        let index = found.unwrap_or_else(|| self.open(file, disk));
        self.kept[index].1.as_ref().unwrap_or(&disk.handle)
    }

    /// Returns the new handle's index.
    fn open(&mut self, file: &Arc<ModelFile>, disk: &DiskFile) -> usize {
        let most = if self.reads_are_scattered { KEPT_FOR_SCATTERED_READS } else { 1 };
        if self.kept.len() == most {
            self.kept.pop_front();
        }
        let handle = reopen(disk);
        if self.reads_are_scattered
            && let Some(handle) = &handle
        {
            stop_reading_ahead(handle);
        }
        self.kept.push_back((file.clone(), handle));
        self.kept.len() - 1
    }
}

/// A second handle, unless the path has come to name another file. `try_clone` would give the first one by another name.
fn reopen(disk: &DiskFile) -> Option<File> {
    // Asked before opening, because opening a named pipe would block.
    if !disk.path.is_file() {
        return None;
    }
    let handle = File::open(&disk.path).ok()?;
    let identity = |file: &File| file.try_clone().and_then(same_file::Handle::from_file).ok();
    (identity(&handle)? == identity(&disk.handle)?).then_some(handle)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::{Seek, SeekFrom};

    use super::*;

    fn disk(file: &ModelFile) -> &DiskFile {
        let Contents::Disk(disk) = &file.0 else { panic!("the file is not on disk") };
        disk
    }

    fn first_byte(handles: &mut Handles, file: &Arc<ModelFile>) -> u8 {
        let mut byte = [0];
        handles.read_at(file, 0, &mut byte).unwrap();
        byte[0]
    }

    /// Handles that Windows would serialise also share their position, on every system.
    #[test]
    fn each_thread_keeps_a_handle_with_a_position_of_its_own() {
        let written = tempfile::NamedTempFile::new().unwrap();
        fs::write(written.path(), "0123456789").unwrap();
        let file = ModelFile::open(written.path()).unwrap();
        let mut threads = [3, 5].map(|position| (position, Handles::for_scattered_reads()));
        for (position, handles) in &mut threads {
            handles.get(&file, disk(&file)).seek(SeekFrom::Start(*position)).unwrap();
        }
        for (position, handles) in &mut threads {
            assert_eq!(handles.get(&file, disk(&file)).stream_position().unwrap(), *position);
        }
    }

    #[test]
    fn many_files_are_read_with_few_handles() {
        let folder = tempfile::tempdir().unwrap();
        let files = [1, 2, 3, 4, 5, 6, 7].map(|byte| {
            let path = folder.path().join(byte.to_string());
            fs::write(&path, [byte]).unwrap();
            (byte, ModelFile::open(&path).unwrap())
        });
        let mut handles = Handles::for_scattered_reads();
        for (byte, file) in files.iter().chain(files.iter().rev()) {
            assert_eq!(first_byte(&mut handles, file), *byte);
        }
        assert_eq!(handles.kept.len(), KEPT_FOR_SCATTERED_READS);
    }

    #[test]
    fn the_file_that_was_opened_is_read_after_it_is_replaced_by_its_like_or_removed() {
        let folder = tempfile::tempdir().unwrap();
        let [path, newer] = ["model", "newer"].map(|name| folder.path().join(name));
        fs::write(&path, "old").unwrap();
        let file = ModelFile::open(&path).unwrap();
        fs::write(&newer, "new").unwrap();
        File::options().write(true).open(&newer).unwrap().set_modified(disk(&file).modified.unwrap()).unwrap();
        fs::rename(newer, &path).unwrap();
        assert_eq!(first_byte(&mut Handles::for_scattered_reads(), &file), b'o');
        fs::remove_file(path).unwrap();
        assert_eq!(first_byte(&mut Handles::for_scattered_reads(), &file), b'o');
    }
}
