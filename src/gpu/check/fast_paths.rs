//! Tries a device's optional features before they are trusted.

use std::hash::{DefaultHasher, Hash, Hasher};

use wgpu::Adapter;

use super::{Bench, twins};
use crate::Result;
use crate::format::block::Format;
use crate::gpu::{CacheFile, Gpu, Tuning};

/// Far above any rounding, and far below what a fault does.
const WRONG: f32 = 0.02;

impl Gpu {
    /// Opens the device with the quickest kernels that give right answers.
    pub(crate) fn open_checked(adapter: &Adapter) -> Result<Self> {
        Self::open(adapter)?.with_working_kernels(|tuning| Self::open_with(adapter, tuning))
    }

    /// A fault may leave the device unusable, so each fall back starts from `reopen`.
    pub(crate) fn with_working_kernels(mut self, reopen: impl Fn(Tuning) -> Result<Self>) -> Result<Self> {
        while self.tuning != Tuning::BASELINE && !self.fast_paths_work() {
            let (tuning, dropped) = match self.tuning.matrix_side {
                0 => (Tuning::BASELINE, "fast kernels"),
                _ => (Tuning { matrix_side: 0, ..self.tuning }, "matrix units"),
            };
            drop(self);
            self = reopen(tuning)?;
            self.fallback =
                Some(format!("this GPU's {dropped} failed a test, so slower ones run: see `emberline check`"));
        }
        Ok(self)
    }

    /// A pass is remembered, for this driver and these shaders.
    fn fast_paths_work(&self) -> bool {
        let mut hasher = DefaultHasher::new();
        (self.pipelines.sources(), format!("{:?} {:?}", self.info, self.tuning)).hash(&mut hasher);
        let passed = CacheFile::new(&format!("fast-paths-{:016x}", hasher.finish()));
        if passed.read().is_some() {
            return true;
        }
        let bench = Bench::new(self, self.tuning);
        let works = [1, 67].into_iter().all(|tokens| {
            let both = [
                twins::row_dots(&bench, Format::Q4_0, tokens),
                twins::attention(&bench, (2, 2, 128), (150, tokens), None),
            ];
            both.iter().all(|measure| measure.as_ref().is_ok_and(|it| it.error < WRONG))
        });
        drop(bench);
        let works = works && self.finish().is_ok();
        if works {
            passed.write(&[]);
        }
        works
    }
}
