//! Reads many rows with few system calls, through a buffer that stays in a core's cache.

use std::ops::Range;
use std::sync::Arc;

use super::{Contents, Handles, ModelFile};
use crate::Result;

/// The most bytes that are read at once, unless a single range is longer.
const MOST_READ_BYTES: usize = 128 << 10;
/// Copying a gap of this many bytes from the page cache costs about as much as another system call.
const LONGEST_GAP: usize = 4 << 10;
/// A read of fewer bytes than this is too short to keep a disk busy.
const SHORT_READ_BYTES: usize = 32 << 10;

/// Some bytes of a file, and what the caller knows them by.
pub(crate) struct Wanted<'a, Tag> {
    pub file: &'a Arc<ModelFile>,
    pub bytes: Range<usize>,
    pub tag: Tag,
}

/// One thread's means of reading. It keeps its buffer, and its own handle on the last file, from call to call.
#[derive(Default)]
pub(crate) struct Gatherer {
    buffer: Vec<u8>,
    handles: Handles,
}

impl Gatherer {
    /// Gives `take` the bytes of each of `wanted`, in the files' order. After an error, all that it got is void.
    pub(crate) fn gather<Tag>(
        &mut self,
        mut wanted: Vec<Wanted<Tag>>,
        mut take: impl FnMut(&Tag, &[u8]),
    ) -> Result<()> {
        // Each matrix's rows come as a rising run, and the stable sort merges such runs in linear time.
        wanted.sort_by_key(|it| (Arc::as_ptr(it.file), it.bytes.start));
        for of_one_file in wanted.chunk_by(|a, b| Arc::ptr_eq(a.file, b.file)) {
            self.gather_from_one_file(of_one_file, &mut take)?;
        }
        Ok(())
    }

    fn gather_from_one_file<Tag>(&mut self, wanted: &[Wanted<Tag>], take: &mut impl FnMut(&Tag, &[u8])) -> Result<()> {
        let shared = wanted[0].file;
        let file = match &shared.0 {
            Contents::Disk(file) => file,
            Contents::Memory(bytes) => {
                for one in wanted {
                    take(&one.tag, &bytes[one.bytes.clone()]);
                }
                return Ok(());
            }
            #[cfg(feature = "hub")]
            Contents::Absent { .. } => unreachable!("a file is read only once it is downloaded"),
        };
        let handle = self.handles.get(shared, file);

        let mut left = wanted;
        while !left.is_empty() {
            let (count, span) = next_read(left);
            if span.len() < SHORT_READ_BYTES {
                file.prefetch_around(span.clone());
            }
            if self.buffer.len() < span.len() {
                self.buffer.resize(span.len(), 0);
            }
            file.fill(handle, span.start, &mut self.buffer[..span.len()])?;
            for one in &left[..count] {
                take(&one.tag, &self.buffer[one.bytes.start - span.start..one.bytes.end - span.start]);
            }
            left = &left[count..];
        }
        file.check_unchanged(handle)
    }
}

/// How many of the first ranges one read covers, and that read's bytes in the file.
fn next_read<Tag>(wanted: &[Wanted<Tag>]) -> (usize, Range<usize>) {
    let mut span = wanted[0].bytes.clone();
    let mut count = 1;
    for next in &wanted[1..] {
        if next.bytes.start > span.end + LONGEST_GAP || next.bytes.end - span.start > MOST_READ_BYTES {
            break;
        }
        span.end = span.end.max(next.bytes.end);
        count += 1;
    }
    (count, span)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::Error;

    fn gather(gatherer: &mut Gatherer, ranges: &[(&Arc<ModelFile>, Range<usize>)]) -> Result<Vec<Vec<u8>>> {
        let wanted = ranges.iter().enumerate().map(|(tag, (file, bytes))| Wanted { file, bytes: bytes.clone(), tag });
        let mut taken = vec![Vec::new(); ranges.len()];
        gatherer.gather(wanted.collect(), |&tag, bytes| taken[tag] = bytes.to_vec())?;
        Ok(taken)
    }

    #[test]
    fn ranges_come_whole_in_any_order_from_any_files() {
        let folder = tempfile::tempdir().unwrap();
        let contents = [251, 241].map(|period| (0..600_000).map(|at| (at % period) as u8).collect::<Vec<_>>());
        let files = [0, 1].map(|index| {
            let path = folder.path().join(index.to_string());
            fs::write(&path, &contents[index]).unwrap();
            ModelFile::open(&path).unwrap()
        });
        // Far apart, near, inside another, longer than a read, and at the very end.
        let ranges =
            [90_000..90_100, 10..900, 20..30, 1000..1500, 100_000..500_000, 100_500..100_600, 599_990..600_000];
        let wanted: Vec<_> = ranges.iter().flat_map(|range| files.iter().map(|file| (file, range.clone()))).collect();
        let expected: Vec<_> = ranges.iter().flat_map(|range| contents.iter().map(|it| &it[range.clone()])).collect();
        assert_eq!(gather(&mut Gatherer::default(), &wanted).unwrap(), expected);
    }

    #[test]
    fn the_file_that_was_opened_is_read_after_another_takes_its_name() {
        let folder = tempfile::tempdir().unwrap();
        let [path, newer] = ["model", "newer"].map(|name| folder.path().join(name));
        fs::write(&path, "old").unwrap();
        let file = ModelFile::open(&path).unwrap();
        fs::write(&newer, "newer").unwrap();
        fs::rename(newer, path).unwrap();
        assert_eq!(gather(&mut Gatherer::default(), &[(&file, 0..3)]).unwrap(), [b"old"]);
    }

    #[test]
    fn a_file_that_shrinks_is_an_error_even_if_the_range_is_still_there() {
        let disk = tempfile::NamedTempFile::new().unwrap();
        fs::write(disk.path(), "0123456789").unwrap();
        let file = ModelFile::open(disk.path()).unwrap();
        disk.as_file().set_len(5).unwrap();
        for range in [0..2, 4..8] {
            let error = gather(&mut Gatherer::default(), &[(&file, range)]).unwrap_err();
            assert!(matches!(error, Error::FileChanged { change: "became shorter", .. }), "{error}");
        }
    }
}
