//! Passes a layer's input to the host, and the CPU's sum back, without ending a submission.
//!
//! A mailbox is mapped only once its submission is done, and the bus idles at each end of one. Here a kernel writes
//! host memory while the host watches it. No API promises when such writes show, or in what order, so every word is
//! emptied beforehand and awaited by itself: a driver that holds them back makes this slow, never wrong.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::mailbox::POLLING_TIME;
use super::native::SharedWords;
use super::{Binding, Gpu};
use crate::plan::ALIGNMENT;
use crate::{Error, Result};

pub(super) const EMPTY: u32 = u32::MAX;
const NAP: Duration = Duration::from_micros(50);

/// The sum, then what `post.wgsl` writes.
pub(crate) struct Exchange {
    shared: SharedWords,
    posted_start: usize,
}

impl Exchange {
    pub(crate) fn new(gpu: &Gpu, width: usize, neurons: usize) -> Result<Self> {
        let posted_start = width.next_multiple_of(ALIGNMENT / 4);
        Ok(Self { shared: SharedWords::new(gpu, &vec![EMPTY; posted_start + width + neurons / 16])?, posted_start })
    }

    pub(crate) fn sum(&self) -> Binding {
        self.shared.binding().slice(0, 4 * self.posted_start)
    }

    pub(crate) fn posted(&self) -> Binding {
        self.shared.binding().slice(4 * self.posted_start, 4 * (self.shared.words().len() - self.posted_start))
    }

    /// For the next submission to read.
    pub(crate) fn put_sum(&self, sum: &[f32]) {
        self.shared.words().iter().zip(sum).for_each(|(word, value)| word.store(value.to_bits(), Relaxed));
    }

    /// Waits for all that was posted. `mask` is empty if none was.
    pub(crate) fn take(&self, gpu: &Gpu, input: &mut [f32], mask: &mut [u32]) -> Result<()> {
        let (values, halves) = self.shared.words()[self.posted_start..].split_at(input.len());
        let halves = &halves[..2 * mask.len()];
        let start = Instant::now();
        let read = |word: &AtomicU32| match word.load(Relaxed) {
            EMPTY => wait_for(word, gpu, start),
            value => Ok(value),
        };
        for (out, word) in input.iter_mut().zip(values) {
            *out = f32::from_bits(read(word)?);
        }
        for (out, pair) in mask.iter_mut().zip(halves.chunks_exact(2)) {
            *out = read(&pair[0])? | read(&pair[1])? << 16;
        }
        Ok(())
    }

    /// Must follow `take` before the next submission. It is apart so that the lanes can start first.
    pub(crate) fn empty(&self) {
        self.shared.words()[self.posted_start..].iter().for_each(|word| word.store(EMPTY, Relaxed));
    }
}

#[cold]
fn wait_for(word: &AtomicU32, gpu: &Gpu, start: Instant) -> Result<u32> {
    let mut idle = false;
    loop {
        match word.load(Relaxed) {
            EMPTY if idle => return Err(Error::Device("what it wrote to host memory never arrived".into())),
            EMPTY if gpu.is_software() || start.elapsed() > POLLING_TIME => {
                std::thread::sleep(NAP);
                idle = gpu.poll(None)?;
            }
            EMPTY => std::hint::spin_loop(),
            value => return Ok(value),
        }
    }
}
