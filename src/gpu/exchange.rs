//! Passes a layer's input to the host, and the CPU's sum back, without ending a submission.
//!
//! A read-back buffer is mapped only once its submission is done, and the bus idles at each end of one. Here a kernel
//! writes host memory while the host watches it. No API promises when such writes show, or in what order, so every
//! word is emptied beforehand and awaited by itself: a driver that holds them back makes this slow, never wrong.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::mapped_buffer::POLLING_TIME;
use super::native::{SharedFloats, SharedWords};
use super::{Binding, Gpu};
use crate::{Error, Result};

pub(super) const EMPTY: u32 = u32::MAX;
const NAP: Duration = Duration::from_micros(50);

pub(crate) struct Exchange {
    /// Each token's input and mask, as `post.wgsl` writes them.
    posted: SharedWords,
    /// `[token][width]`
    sums: Mutex<SharedFloats>,
    /// The values in an input.
    pub(super) width: usize,
    /// The words from one token's input to the next one's: a multiple of 4, as `width` is.
    pub(super) pitch: usize,
}

impl Exchange {
    pub(crate) fn new(gpu: &Gpu, tokens: usize, width: usize, mask_words: usize) -> Result<Self> {
        let pitch = (width + 2 * mask_words).next_multiple_of(4);
        Ok(Self {
            posted: SharedWords::new(gpu, &vec![EMPTY; tokens * pitch])?,
            sums: Mutex::new(SharedFloats::zeros(gpu, tokens * width)?),
            width,
            pitch,
        })
    }

    pub(crate) fn sums(&self) -> Binding {
        self.lock_sums().binding()
    }

    pub(crate) fn posted(&self) -> Binding {
        self.posted.binding()
    }

    /// The CPU's sums, for the next submission to read. The GPU has read a layer's by the time that it posts a later input.
    pub(crate) fn lock_sums(&self) -> MutexGuard<'_, SharedFloats> {
        self.sums.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until the GPU has posted a token's input, and moves it to `input`.
    pub(crate) fn take_input(&self, gpu: &Gpu, token: usize, input: &mut [f32]) -> Result<()> {
        let (words, start) = (&self.posted_for(token)[..self.width], Instant::now());
        for (out, word) in input.iter_mut().zip(words) {
            *out = f32::from_bits(read(word, gpu, start)?);
        }
        empty(words);
        Ok(())
    }

    /// Waits until the GPU has posted a token's mask, which comes after the inputs, and moves it to `mask`.
    pub(crate) fn take_mask(&self, gpu: &Gpu, token: usize, mask: &mut [u32]) -> Result<()> {
        let (words, start) = (&self.posted_for(token)[self.width..][..2 * mask.len()], Instant::now());
        for (out, [low, high]) in mask.iter_mut().zip(words.as_chunks().0) {
            *out = read(low, gpu, start)? | read(high, gpu, start)? << 16;
        }
        empty(words);
        Ok(())
    }

    fn posted_for(&self, token: usize) -> &[AtomicU32] {
        &self.posted.words()[token * self.pitch..][..self.pitch]
    }
}

fn empty(words: &[AtomicU32]) {
    for word in words {
        word.store(EMPTY, Relaxed);
    }
}

#[inline]
fn read(word: &AtomicU32, gpu: &Gpu, start: Instant) -> Result<u32> {
    match word.load(Relaxed) {
        EMPTY => wait_for(word, gpu, start),
        value => Ok(value),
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
