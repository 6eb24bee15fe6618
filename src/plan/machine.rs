//! What the planner knows about the machine.

use serde::{Deserialize, Serialize};

use super::workspace::WorkspaceRules;

#[derive(Clone, Debug)]
pub(crate) struct Machine {
    /// The name of the GPU, or of the CPU back end.
    pub name: String,
    pub threads: usize,
    pub available_ram: u64,
    /// The most RAM that the GPU may read directly.
    pub pinned_limit: u64,
    pub gpu: Option<GpuMemory>,
    pub workspace_rules: WorkspaceRules,
    /// They are not measured for a model that turns out to fit.
    pub rates: Option<Rates>,
}

/// A GPU's memory, in bytes.
#[derive(Clone, Debug)]
pub(crate) struct GpuMemory {
    /// `None` if the back end cannot say.
    pub free: Option<u64>,
    pub host_heap: HostHeap,
    /// Memory of an integrated GPU that firmware keeps from the system, and that is free.
    pub set_aside: u64,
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
    /// The most threads in a workgroup; at least 256.
    pub workgroup_threads: usize,
    /// Whether a kernel may bind 16 storage buffers, where WebGPU promises 8. Long chunks, hot gates and prefetching need more.
    pub has_spare_binding: bool,
    /// Whether the tuning lets a mixture guess the next one's experts.
    pub guesses_experts: bool,
    /// The most bytes of workgroup memory that a kernel may take.
    pub workgroup_bytes: usize,
    pub has_matrix_units: bool,
}

/// Where the driver takes pinned RAM from. Some drivers hand out more than that holds, and then fail a submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HostHeap {
    /// The driver sets no limit of its own.
    Unlimited,
    /// A heap with so many bytes free.
    #[cfg_attr(target_vendor = "apple", allow(dead_code, reason = "Metal has no such heap"))]
    Free(u64),
    /// The heap that serves as VRAM, such as Metal's working set.
    SharedWithVram,
}

impl GpuMemory {
    /// The most that can be pinned while no VRAM is in use. An eighth of a heap is left to the driver and the desktop.
    pub(crate) fn pinnable(&self) -> u64 {
        match (self.host_heap, self.free) {
            (HostHeap::Free(free), _) | (HostHeap::SharedWithVram, Some(free)) => free / 8 * 7,
            (HostHeap::Unlimited, _) | (HostHeap::SharedWithVram, None) => u64::MAX,
        }
    }

    /// The VRAM that a driver takes: its reserve, and 8 bytes of page table for each 4 KiB that is pinned.
    pub(crate) fn driver_bytes(&self, pinned: usize) -> usize {
        if self.driver_reserve == 0 { 0 } else { self.driver_reserve + pinned / 512 }
    }

    /// The VRAM that a buffer of `bytes` takes. Small ones share blocks of two pages.
    pub(crate) fn footprint(&self, bytes: usize) -> usize {
        if bytes < 2 * self.page { bytes.next_power_of_two() } else { bytes.next_multiple_of(self.page) }
    }
}

/// Measured speeds, in bytes of weights a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rates {
    pub vram: f64,
    pub staged: f64,
    pub cpu: f64,
    /// Seconds to submit a little work and read its result.
    pub round_trip: f64,
    /// `None` if the GPU cannot read host memory, or read it wrongly.
    pub direct: Option<DirectRates>,
    /// `None` without a GPU, and for a software one, which has no watchdog and is never chosen for its speed.
    pub multiply_adds: Option<MultiplyAdds>,
}

/// Multiply-adds a second, in the products of a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MultiplyAdds {
    pub gpu: f64,
    pub cpu: f64,
}

/// The tokens of a typical prompt for each token of its reply.
const PROMPT_TOKENS: f64 = 2.0;
/// The bytes of a weight in the probe's Q4_0.
const WEIGHT_BYTES: f64 = 18.0 / 32.0;

impl Rates {
    /// The bytes a second at which a GEMM's cold weights reach VRAM, by the quicker of the two lanes that use the bus.
    pub(super) fn upload(&self) -> f64 {
        self.direct.map_or(self.staged, |direct| direct.alone.max(self.staged))
    }

    /// Whether the CPU would finish a typical prompt and its reply before a GPU that holds the whole model.
    pub(crate) fn cpu_is_faster(&self) -> bool {
        let seconds = |bytes: f64, multiply_adds: f64| WEIGHT_BYTES / bytes + PROMPT_TOKENS / multiply_adds;
        self.multiply_adds.is_some_and(|products| seconds(self.cpu, products.cpu) < seconds(self.vram, products.gpu))
    }

    /// For rates that come from a file.
    pub(crate) fn is_plausible(&self) -> bool {
        let direct = self.direct.iter().flat_map(|it| [it.alone, it.beside_cpu, it.cpu_beside]);
        let delays = self.direct.iter().filter_map(|it| it.cpu_delay);
        let products = self.multiply_adds.iter().flat_map(|it| [it.gpu, it.cpu]);
        [self.vram, self.staged, self.cpu]
            .into_iter()
            .chain(direct)
            .chain(products)
            .all(|rate| (1.0..1e15).contains(&rate))
            && delays.chain([self.round_trip]).all(|seconds| (0.0..100.0).contains(&seconds))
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
    /// The seconds that the CPU lane loses in a layer of listed neurons: its input and its sum travel, and its threads start and
    /// add up their sums. It is timed only for such a model, and only if the GPU posts early.
    // A file that lacks this field is refused, so that the probe runs again.
    #[serde(deserialize_with = "Option::deserialize")]
    pub cpu_delay: Option<f64>,
}
