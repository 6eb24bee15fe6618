//! The staged lane: threads copy cold weights into an upload buffer.

use std::sync::{Mutex, PoisonError};

use wgpu::WriteOnly;

use crate::cpu::{Pool, copy_streaming};

/// What a thread copies before it asks for more.
const JOB_BYTES: usize = 48 << 10;

/// Fills the start of `out` with all of `source`, or with its listed records of one size. Returns the bytes written.
/// The calling thread runs `meanwhile` before it joins in.
pub(crate) fn stage(
    pool: &Pool,
    mut out: WriteOnly<[u8]>,
    source: &[u8],
    listed: Option<(&[u32], usize)>,
    meanwhile: &mut (dyn FnMut() + Send),
) -> usize {
    let mut take = move |bytes| out.split_off(..bytes).expect("the plan makes room for every neuron");
    let Some((entries, record)) = listed else {
        let jobs = source.chunks(JOB_BYTES).map(|part| (take(part.len()), part));
        share_out(pool, jobs, |(out, part)| copy_streaming(out, part), meanwhile);
        return source.len();
    };
    let jobs = entries.chunks(JOB_BYTES.div_ceil(record)).map(|entries| (take(entries.len() * record), entries));
    let gather = |(mut out, entries): (WriteOnly<[u8]>, &[u32])| {
        for (index, &entry) in entries.iter().enumerate() {
            copy_streaming(
                out.slice(index * record..(index + 1) * record),
                &source[entry as usize * record..][..record],
            );
        }
    };
    share_out(pool, jobs, gather, meanwhile);
    entries.len() * record
}

/// Each thread takes the next job until none is left.
pub(super) fn share_out<Job>(
    pool: &Pool,
    jobs: impl Iterator<Item = Job> + Send,
    work: impl Fn(Job) + Sync,
    meanwhile: &mut (dyn FnMut() + Send),
) {
    let (jobs, meanwhile) = (Mutex::new(jobs), Mutex::new(meanwhile));
    let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
    pool.run(&|thread| {
        if thread == 0 {
            meanwhile.lock().unwrap_or_else(PoisonError::into_inner)();
        }
        std::iter::from_fn(next).for_each(&work);
    });
}
