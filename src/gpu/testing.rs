//! The adapter that tests run on.

use std::io::Write;

use wgpu::Adapter;

use super::{Gpu, Tuning, adapters, choose};
use crate::plan::DeviceChoice;

/// A real GPU, or else a software one. With neither, CI fails and any other run says that it skipped.
pub(crate) fn adapter() -> Option<Adapter> {
    let mut all = adapters();
    let infos: Vec<_> = all.iter().map(Adapter::get_info).collect();
    if all.is_empty() {
        assert!(std::env::var_os("CI").is_none(), "no GPU adapter: install mesa-vulkan-drivers");
        // Straight to the stream, since the harness hides what a passing test prints.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        let _ = writeln!(std::io::stderr(), "SKIPPED {test}: no GPU adapter, not even a software one");
        return None;
    }
    Some(all.swap_remove(choose(&infos, &DeviceChoice::Auto).unwrap().unwrap_or(0)))
}

impl Gpu {
    /// With WebGPU's default limits, and no optional feature.
    pub(crate) fn open_weakest(adapter: &Adapter) -> Self {
        Self::open_within(adapter, Tuning::BASELINE, wgpu::Features::empty(), wgpu::Limits::default()).unwrap()
    }

    /// Acts as a driver that has only `bytes` to give.
    pub(crate) fn refuse_past(&self, bytes: usize) {
        self.ledger.refusal.set(bytes).unwrap();
    }

    /// A function that loses the device.
    pub(crate) fn loser(&self) -> impl FnOnce() + use<> {
        let device = self.device.clone();
        move || device.destroy()
    }
}
