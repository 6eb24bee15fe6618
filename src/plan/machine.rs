//! What the planner knows about the machine.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub(crate) struct Machine {
    /// Of the GPU, or of the CPU back end.
    pub name: String,
    pub threads: usize,
    pub available_ram: u64,
    /// The most RAM that the GPU may read directly.
    pub pinned_limit: u64,
    pub gpu: Option<GpuMemory>,
    /// Not measured for a model that turns out to fit.
    pub rates: Option<Rates>,
}

/// In bytes.
#[derive(Clone, Debug)]
pub(crate) struct GpuMemory {
    /// `None` if the back end cannot say.
    pub free: Option<u64>,
    /// Anything but a discrete card, a software adapter included.
    pub shared_with_cpu: bool,
    /// An integrated GPU: what it takes is gone from RAM, so the two have one budget.
    pub unified: bool,
    /// What the driver takes for itself, and small allocations for their blocks.
    pub driver_reserve: usize,
    /// The size of a page of VRAM.
    pub page: usize,
    pub binding_limit: usize,
    pub buffer_limit: usize,
}

impl GpuMemory {
    /// The VRAM that a driver takes: its reserve, and 8 bytes of page table for each 4 KiB that is pinned.
    pub(crate) fn driver_bytes(&self, pinned: usize) -> usize {
        if self.driver_reserve == 0 { 0 } else { self.driver_reserve + pinned / 512 }
    }

    /// The VRAM that a buffer of `bytes` takes. Small ones share blocks of two pages.
    pub(crate) fn footprint(&self, bytes: usize) -> usize {
        if bytes < 2 * self.page { bytes.next_power_of_two() } else { bytes.next_multiple_of(self.page) }
    }
}

/// Bytes of weights a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub vram: f64,
    pub staged: f64,
    pub cpu: f64,
    /// Seconds to submit a little work and read its result.
    pub round_trip: f64,
    /// `None` if the GPU cannot read host memory, or read it wrongly.
    pub direct: Option<DirectRates>,
}

impl Rates {
    /// For rates that come from a file.
    pub(crate) fn is_plausible(&self) -> bool {
        let direct = self.direct.iter().flat_map(|it| [it.alone, it.beside_cpu, it.cpu_beside]);
        [self.vram, self.staged, self.cpu].into_iter().chain(direct).all(|rate| (1.0..1e15).contains(&rate))
            && (0.0..100.0).contains(&self.round_trip)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DirectRates {
    pub alone: f64,
    /// The direct and the CPU lane at once, when they compete for the same memory.
    pub beside_cpu: f64,
    pub cpu_beside: f64,
    /// What a kernel writes to host memory shows there before its submission ends.
    pub posts_early: bool,
}
