//! Threads that read records from the model's files, and pack them into the slots of the disk's cache.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use crate::format::file::{Gatherer, Handles};
use crate::format::prepared::CLUSTER_NEURONS;
use crate::plan::{Band, DiskCache};
use crate::{Error, Result};

/// The number of reader threads. They mostly wait, and a flash disk is quickest with many reads under way.
const THREADS: usize = 16;
/// The most bytes between two rows that share a read. Such a gap costs a flash disk no more than another request.
const LONGEST_GAP: usize = 32 << 10;

/// Some neighbouring records of a band, and where they go.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub first: usize,
    pub records: usize,
    pub slot: usize,
    pub offset: usize,
}

/// What a thread reads in one go: a part of an expert, or some neurons of one cluster.
pub(super) struct Job {
    pub band: usize,
    spans: [Span; CLUSTER_NEURONS],
    length: usize,
}

impl Job {
    pub(super) fn new(band: usize, span: Span) -> Self {
        Self { band, spans: [span; CLUSTER_NEURONS], length: 1 }
    }

    pub(super) fn push(&mut self, span: Span) {
        self.spans[self.length] = span;
        self.length += 1;
    }

    pub(super) fn spans(&self) -> &[Span] {
        &self.spans[..self.length]
    }
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// Jobs that only warm the system's page cache.
    guesses: VecDeque<Job>,
    /// How many spans each slot still lacks.
    pending: Vec<u32>,
    running: usize,
    failure: Option<Error>,
    closed: bool,
}

/// The memory of one cached item, in chunks of 16 bytes, which keeps packed rows aligned.
pub(super) type Slot = Box<[u128]>;

struct Shared {
    bands: Vec<Band>,
    slots: Vec<Mutex<Slot>>,
    queue: Mutex<Queue>,
    posted: Condvar,
    finished: Condvar,
    reads: AtomicU64,
    bytes: AtomicU64,
}

pub(super) struct Readers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Readers {
    pub(super) fn new(bands: Vec<Band>, cache: DiskCache) -> Result<Self> {
        let files = bands.iter().flat_map(|band| &band.parts).map(|(matrix, _)| matrix.file());
        let distinct: HashMap<_, _> = files.map(|file| (Arc::as_ptr(file), file)).collect();
        for file in distinct.values() {
            file.expect_scattered_reads();
        }
        let shared = Arc::new(Shared {
            bands,
            slots: (0..cache.slots).map(|_| Mutex::new(vec![0; cache.slot_bytes / 16].into())).collect(),
            queue: Mutex::new(Queue { pending: vec![0; cache.slots], ..Queue::default() }),
            posted: Condvar::new(),
            finished: Condvar::new(),
            reads: 0.into(),
            bytes: 0.into(),
        });
        let mut readers = Self { shared, threads: Vec::new() };
        for _ in 0..THREADS {
            let shared = readers.shared.clone();
            let thread = thread::Builder::new().name("emberline-disk".into()).spawn(move || shared.serve());
            let refusal = |error| Error::OutOfMemory(format!("cannot start the threads that read the disk: {error}"));
            readers.threads.push(thread.map_err(refusal)?);
        }
        Ok(readers)
    }

    pub(super) fn bands(&self) -> &[Band] {
        &self.shared.bands
    }

    pub(super) fn post(&self, job: Job) {
        let mut queue = lock(&self.shared.queue);
        for span in job.spans() {
            queue.pending[span.slot] += 1;
        }
        queue.jobs.push_back(job);
        self.shared.posted.notify_one();
    }

    /// Has the system fetch a job's bytes, once no other job waits.
    pub(super) fn post_guess(&self, job: Job) {
        lock(&self.shared.queue).guesses.push_back(job);
        self.shared.posted.notify_one();
    }

    pub(super) fn drop_guesses(&self) {
        lock(&self.shared.queue).guesses.clear();
    }

    /// Waits until all that was posted for the slot is in it. Any failed read is an error, until `reset`.
    pub(super) fn wait_for(&self, slot: usize) -> Result<MutexGuard<'_, Slot>> {
        let is_waiting = |queue: &mut Queue| queue.pending[slot] > 0 && queue.failure.is_none();
        let queue = self.shared.finished.wait_while(lock(&self.shared.queue), is_waiting);
        let failure = queue.unwrap_or_else(PoisonError::into_inner).failure.take();
        match failure {
            Some(error) => Err(error),
            None => Ok(lock(&self.shared.slots[slot])),
        }
    }

    /// Drops the jobs that have not begun, and waits for the others.
    pub(super) fn reset(&self) {
        let mut queue = lock(&self.shared.queue);
        queue.jobs.clear();
        let queue = self.shared.finished.wait_while(queue, |queue| queue.running > 0);
        let mut queue = queue.unwrap_or_else(PoisonError::into_inner);
        queue.pending.fill(0);
        queue.failure = None;
    }

    /// The reads since the last call, and their bytes.
    pub(super) fn take_counts(&self) -> (u64, u64) {
        (self.shared.reads.swap(0, Relaxed), self.shared.bytes.swap(0, Relaxed))
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        lock(&self.shared.queue).closed = true;
        self.shared.posted.notify_all();
        for thread in self.threads.drain(..) {
            // A reader reports its failures through the queue.
            let _ = thread.join();
        }
    }
}

/// One matrix's row of a record.
struct Row {
    /// The address of the row's file, which tells files apart.
    file: usize,
    bytes: Range<usize>,
    part: usize,
    source_row: usize,
    slot: usize,
    packed: Range<usize>,
}

impl Shared {
    fn serve(&self) {
        let (mut handles, mut rows, mut stored) = (Handles::for_scattered_reads(), Vec::new(), Vec::new());
        let mut queue = lock(&self.queue);
        while !queue.closed {
            if queue.jobs.is_empty()
                && let Some(guess) = queue.guesses.pop_front()
            {
                drop(queue);
                self.prefetch(&guess);
                queue = lock(&self.queue);
                continue;
            }
            let Some(job) = queue.jobs.pop_front() else {
                queue = self.posted.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            queue.running += 1;
            drop(queue);
            let result = self.read(&job, &mut handles, &mut rows, &mut stored);
            queue = lock(&self.queue);
            queue.running -= 1;
            match result {
                Ok(()) => {
                    for span in job.spans() {
                        queue.pending[span.slot] -= 1;
                    }
                }
                Err(error) => queue.failure = Some(error),
            }
            self.finished.notify_one();
        }
    }

    /// Has the system fetch a part of an expert into its page cache. The part's rows are neighbours in each matrix.
    fn prefetch(&self, job: &Job) {
        let (band, Span { first, records, .. }) = (&self.bands[job.band], job.spans[0]);
        for (matrix, _) in band.parts.iter().filter(|(matrix, _)| !matrix.is_scattered()) {
            let [(file, first_row), (_, last_row)] =
                [first, first + records - 1].map(|it| matrix.locate(band.source_row(it)));
            file.prefetch(first_row.start..last_row.end);
        }
    }

    /// Reads and packs rows that their file does not hold in one piece.
    fn read_scattered(&self, job: &Job) -> Result<()> {
        let band = &self.bands[job.band];
        for &Span { first, records, slot, offset } in job.spans() {
            let mut packed = vec![0; records * band.record_bytes()];
            band.write(first, &mut packed, &mut Gatherer::default())?;
            self.reads.fetch_add(1, Relaxed);
            self.bytes.fetch_add(packed.len() as u64, Relaxed);
            bytemuck::cast_slice_mut(&mut lock(&self.slots[slot]))[offset..][..packed.len()].copy_from_slice(&packed);
        }
        Ok(())
    }

    /// Reads and packs a job's rows. Those close together in a file take one read, as a prepared file's cluster does.
    fn read(&self, job: &Job, handles: &mut Handles, rows: &mut Vec<Row>, stored: &mut Vec<u8>) -> Result<()> {
        let band = &self.bands[job.band];
        if band.parts.iter().any(|(matrix, _)| matrix.is_scattered()) {
            return self.read_scattered(job);
        }
        rows.clear();
        for &Span { first, records, slot, mut offset } in job.spans() {
            for source_row in (first..first + records).map(|record| band.source_row(record)) {
                for (part, (matrix, _)) in band.parts.iter().enumerate() {
                    let (file, bytes) = matrix.locate(source_row);
                    let packed = offset..offset + matrix.format.packed_bytes(matrix.columns);
                    offset = packed.end;
                    rows.push(Row { file: Arc::as_ptr(file).addr(), bytes, part, source_row, slot, packed });
                }
            }
        }
        rows.sort_unstable_by_key(|row| (row.file, row.bytes.start));

        for near in rows.chunk_by(|a, b| a.file == b.file && b.bytes.start <= a.bytes.end + LONGEST_GAP) {
            let (start, length) = (near[0].bytes.start, near[near.len() - 1].bytes.end - near[0].bytes.start);
            stored.resize(stored.len().max(length), 0);
            let (file, _) = band.parts[near[0].part].0.locate(near[0].source_row);
            handles.read_at(file, start, &mut stored[..length])?;
            self.reads.fetch_add(1, Relaxed);
            self.bytes.fetch_add(length as u64, Relaxed);
            for together in near.chunk_by(|a, b| a.slot == b.slot) {
                let mut slot = lock(&self.slots[together[0].slot]);
                for row in together {
                    let out = &mut bytemuck::cast_slice_mut(&mut slot)[row.packed.clone()];
                    band.parts[row.part].0.pack(&stored[row.bytes.start - start..row.bytes.end - start], out);
                }
            }
        }
        Ok(())
    }
}
