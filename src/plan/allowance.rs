//! How much of each memory a plan may take.

use super::{Machine, Options, Summary};
use crate::{Error, Result};

/// Left free by default, for the desktop and for other programs.
const MARGIN: u64 = 512 << 20;
/// Assumed of a discrete GPU whose back end cannot say what is free.
const ASSUMED_VRAM: u64 = 3 << 30;

/// In bytes.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    pub vram: u64,
    pub ram: u64,
    /// For both, where they are one memory.
    pub together: Option<u64>,
}

fn less_margin(free: u64) -> u64 {
    free - MARGIN.min(free / 4)
}

impl Allowance {
    pub(super) fn new(machine: &Machine, options: &Options) -> Self {
        let ram = options.ram_budget.unwrap_or(less_margin(machine.available_ram));
        let Some(memory) = &machine.gpu else { return Self { vram: 0, ram, together: None } };
        let guess = if memory.shared_with_cpu { machine.available_ram / 2 } else { ASSUMED_VRAM };
        let vram = options.vram_budget.or(memory.free.map(less_margin)).unwrap_or(guess);
        if !memory.unified {
            return Self { vram, ram, together: None };
        }
        // Firmware may set memory aside for the GPU, which the system then does not count as its own.
        let together = options.vram_budget.into_iter().chain(options.ram_budget).min().unwrap_or(ram.max(vram));
        Self { vram: vram.min(together), ram: together, together: Some(together) }
    }

    /// Divides one memory, so that RAM has at least `bytes`, and all that a GPU which would take `vram` leaves.
    pub(super) fn leaving_in_ram(self, bytes: u64, vram: u64) -> Self {
        let Some(together) = self.together else { return self };
        let vram = vram.min(together.saturating_sub(bytes));
        Self { vram, ram: together - vram, ..self }
    }

    /// Fails if the plan takes too much RAM.
    pub(super) fn check(&self, plan: &Summary) -> Result<()> {
        let needed = plan.host_bytes.saturating_add(if self.together.is_some() { plan.vram_bytes } else { 0 });
        if needed > self.ram { Err(Error::Budget { memory: "RAM", needed, budget: self.ram }) } else { Ok(()) }
    }
}
