//! Threads that stay awake between jobs, because a token is hundreds of jobs of microseconds each.
//!
//! A job borrows from its caller's stack. That is sound because [`Team::run`] neither returns nor
//! unwinds until every worker has finished the job or can no longer start it.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, fence};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::cores::{PerformanceCores, Topology};
use super::stages::MAX_STAGES;
use crate::plan::MAX_THREADS;
use crate::{Error, Result};

/// How long an idle worker spins before it parks: longer than the gap between two layers, or two tokens.
const STAY_AWAKE: Duration = Duration::from_millis(10);
/// How often a spinning thread lets others have its core.
const YIELD_EVERY: Duration = Duration::from_micros(100);

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const RUNNING: u8 = 2;
const STOP: u8 = 3;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// A value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Padded<T>(pub T);

#[derive(Default)]
struct JobSlot {
    state: AtomicU8,
    parked: AtomicBool,
    job: UnsafeCell<Option<Job<'static>>>,
}

// SAFETY: `job` is written only by the holder of the one `Team` while `state` is `IDLE`, and read
// only by the worker while it is `RUNNING`. The changes of state order the two.
unsafe impl Sync for JobSlot {}

struct Shared {
    slots: Vec<Padded<JobSlot>>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    /// There are more threads than processors, so spinning would keep the awaited thread from running.
    crowded: bool,
}

/// A fixed set of threads, of which the caller is thread 0.
///
/// A job that finds the pool busy, because it comes from another thread or from inside a job, runs
/// on its caller alone, with the same result.
pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
    /// For each thread and stage, the items of its share that nobody has taken.
    pub(super) shares: Vec<Padded<[AtomicU64; MAX_STAGES]>>,
}

impl Pool {
    pub(crate) fn new(threads: usize) -> Result<Self> {
        Self::on_cores(threads, Topology::allowed().and_then(|topology| topology.cores_for(threads)))
    }

    /// The workers keep to `cores`, if there are any. The caller's thread is the application's, so it is left free.
    pub(super) fn on_cores(threads: usize, cores: Option<PerformanceCores>) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::InvalidInput(format!("cannot run on {threads} threads: choose 1 to {MAX_THREADS}")));
        }
        #[cfg(windows)]
        super::cores::decline_throttling();
        let shared = Arc::new(Shared {
            slots: (1..threads).map(|_| Padded::default()).collect(),
            panic: Mutex::new(None),
            crowded: thread::available_parallelism().is_ok_and(|processors| threads > processors.get()),
        });
        let shares = (0..threads).map(|_| Padded::default()).collect();
        let mut pool = Self { shared, workers: Vec::new(), busy: AtomicBool::new(false), shares };
        for index in 1..threads {
            let (shared, cores) = (Arc::clone(&pool.shared), cores.clone());
            let worker = thread::Builder::new().name(format!("emberline-{index}")).spawn(move || {
                if let Some(cores) = cores {
                    cores.keep_this_thread();
                }
                shared.serve(index);
            });
            pool.workers.push(worker.map_err(|error| {
                Error::InvalidInput(format!("cannot start {threads} threads ({error}): choose fewer"))
            })?);
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.shares.len()
    }

    /// Calls `job` once with each thread's index, and waits for all. The calls must not wait for each other.
    pub(crate) fn run(&self, job: &(dyn Fn(usize) + Sync)) {
        match self.team() {
            Some(mut team) => team.run(Latecomers::Awaited, job, || job(0)),
            None => {
                for index in 0..self.threads() {
                    job(index);
                }
            }
        }
    }

    /// Reserves the workers, if there are any and they are free.
    pub(super) fn team(&self) -> Option<Team<'_>> {
        (!self.workers.is_empty() && !self.busy.swap(true, Acquire)).then(|| Team(self))
    }

    /// Spins until another thread of this pool makes `ready` true.
    pub(super) fn wait_until(&self, ready: impl Fn() -> bool) {
        while !self.shared.spin_until(&ready) {}
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for (Padded(slot), worker) in self.shared.slots.iter().zip(&self.workers) {
            slot.state.store(STOP, SeqCst);
            worker.thread().unpark();
        }
        for worker in self.workers.drain(..) {
            // Workers catch their jobs' panics, so there is no error to pass on.
            let _ = worker.join();
        }
    }
}

/// What becomes of a worker that has not started a job when the caller has finished its own part.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Latecomers {
    Awaited,
    Excused,
}

/// The sole use of a pool's workers.
pub(super) struct Team<'a>(&'a Pool);

impl Team<'_> {
    /// Offers `job` to every worker, and runs `own_part` on this thread.
    pub(super) fn run(&mut self, latecomers: Latecomers, job: Job<'_>, own_part: impl FnOnce()) {
        let Pool { shared, workers, .. } = self.0;
        // SAFETY: only the lifetime changes, and no worker uses the job after the last loop below.
        let job = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        for Padded(slot) in &shared.slots {
            // SAFETY: this is the one team, and the last job left every slot idle.
            unsafe { *slot.job.get() = Some(job) };
            slot.state.store(OFFERED, Release);
        }
        // Either a worker sees the offer before it parks, or this thread sees that it has parked.
        fence(SeqCst);
        for (Padded(slot), worker) in shared.slots.iter().zip(workers) {
            if slot.parked.load(Relaxed) {
                worker.thread().unpark();
            }
        }
        let outcome = catch_unwind(AssertUnwindSafe(own_part));
        for Padded(slot) in &shared.slots {
            if latecomers == Latecomers::Excused && slot.state.load(Relaxed) == OFFERED {
                // If this fails, the worker has just started.
                let _ = slot.state.compare_exchange(OFFERED, IDLE, Relaxed, Relaxed);
            }
            self.0.wait_until(|| slot.state.load(Acquire) == IDLE);
        }
        let workers_panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = outcome.err().or(workers_panic) {
            resume_unwind(panic);
        }
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        self.0.busy.store(false, Release);
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let Padded(slot) = &self.slots[index - 1];
        let has_job = || slot.state.load(SeqCst) != IDLE;
        loop {
            if !self.spin_until(has_job) {
                slot.parked.store(true, SeqCst);
                if !has_job() {
                    thread::park();
                }
                slot.parked.store(false, Relaxed);
            }
            match slot.state.compare_exchange(OFFERED, RUNNING, Acquire, Relaxed) {
                Ok(_) => {
                    // SAFETY: the state is `RUNNING`, so the caller leaves the cell alone and keeps the job alive.
                    if let Some(job) = unsafe { *slot.job.get() }
                        && let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(index)))
                    {
                        self.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic);
                    }
                    slot.state.store(IDLE, Release);
                }
                Err(STOP) => return,
                Err(_) => {}
            }
        }
    }

    /// Whether `ready` came true within [`STAY_AWAKE`].
    fn spin_until(&self, ready: impl Fn() -> bool) -> bool {
        let (mut start, mut next_yield) = (None, YIELD_EVERY);
        loop {
            for _ in 0..64 {
                if ready() {
                    return true;
                }
                std::hint::spin_loop();
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited > STAY_AWAKE {
                return false;
            }
            if self.crowded || waited > next_yield {
                thread::yield_now();
                next_yield = waited + YIELD_EVERY;
            }
        }
    }
}
