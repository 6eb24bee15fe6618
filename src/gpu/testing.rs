//! The adapter that tests run on.

use std::io::Write;

use wgpu::Adapter;

use super::counter::Counter;
use super::{Gpu, Tuning, adapters, choose};
use crate::plan::DeviceChoice;

/// A real GPU, or else a software one. With neither, CI fails and any other run says that it skipped.
pub(crate) fn adapter() -> Option<Adapter> {
    let mut all = adapters();
    if all.is_empty() {
        assert!(std::env::var_os("CI").is_none(), "no GPU adapter: install mesa-vulkan-drivers");
        // Straight to the stream, since the harness hides what a passing test prints.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(std::io::stderr(), "SKIPPED {test}: no GPU adapter, not even a software one");
        return None;
    }
    Some(all.swap_remove(choose(&all, &DeviceChoice::Auto).unwrap().unwrap_or(0)))
}

impl Gpu {
    /// Opens the adapter with WebGPU's default limits, and no optional feature.
    pub(crate) fn open_weakest(adapter: &Adapter) -> Self {
        Self::open_within(adapter, Tuning::BASELINE, wgpu::Features::empty(), wgpu::Limits::default()).unwrap()
    }

    /// Opens the adapter with cooperative matrices, even if it only emulates them. It fails the test if there are none.
    pub(crate) fn open_with_matrix_units() -> Self {
        let adapter = adapter().expect("an adapter");
        let tuning = Tuning::with_every_feature(&adapter, adapter.features(), &adapter.limits());
        assert!(tuning.matrix_side > 0, "{} has no cooperative matrices", adapter.get_info().name);
        Self::open_with(&adapter, Tuning { integer_gemm: false, half_gemm: false, ..tuning }).unwrap()
    }

    /// Compiles the shaders from now on with their bounds checks.
    pub(crate) fn check_bounds(&mut self) {
        self.pipelines.checks_bounds = true;
    }

    /// Acts as a driver that has only `bytes` to give.
    pub(crate) fn refuse_past(&self, bytes: usize) {
        self.ledger.refusal.set(bytes).unwrap();
    }

    /// Acts as Metal when it is short of memory: after so many more submissions, one is dropped in silence.
    pub(crate) fn drop_submission(&self, after: usize) {
        *self.until_dropped.lock().unwrap() = Some(after);
    }

    /// Whether the submission that was to be dropped has come.
    pub(crate) fn has_dropped_submission(&self) -> bool {
        self.until_dropped.lock().unwrap().is_none()
    }

    pub(super) fn unless_dropped<T>(&self, commands: impl Iterator<Item = T>) -> Vec<T> {
        let (commands, mut until_dropped) = (commands.collect(), self.until_dropped.lock().unwrap());
        let is_dropped = *until_dropped == Some(0);
        *until_dropped = until_dropped.and_then(|left| left.checked_sub(1));
        if is_dropped { Vec::new() } else { commands }
    }

    /// Forgets a dropped submission, and keeps the compiled kernels.
    pub(crate) fn revive(&mut self) {
        (self.failure, self.until_dropped, self.counter) = Default::default();
        self.counter = Some(Counter::new(self).unwrap());
    }

    /// Acts as a card with no resizable BAR.
    pub(crate) fn upload_from_ram(&mut self) {
        self.uploads_from_ram = true;
    }

    /// A function that loses the device.
    pub(crate) fn loser(&self) -> impl FnOnce() + use<> {
        let device = self.device.clone();
        move || device.destroy()
    }
}
