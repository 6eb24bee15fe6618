//! How much of each memory a plan may take.

use super::{HostHeap, Machine, Options, Summary};
use crate::{Error, Result};

/// Left free by default, for the desktop and for other programs.
const MARGIN: u64 = 512 << 20;
/// The most RAM that pages of the KV cache take when no budget is given.
const MOST_DEFAULT_SWAP: u64 = 8 << 30;
/// Assumed of a discrete GPU whose back end cannot say what is free.
const ASSUMED_VRAM: u64 = 3 << 30;

/// The limits on a plan, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    pub vram: u64,
    pub ram: u64,
    /// The limit on both, where they are one memory.
    pub together: Option<u64>,
    pub pinned: u64,
    /// The limit on VRAM and pinned RAM, where the driver takes both from one heap.
    pub vram_and_pinned: Option<u64>,
    /// What a plan that uses the disk leaves free beyond the usual margin.
    pub spill_margin: u64,
}

fn less_margin(free: u64) -> u64 {
    free - MARGIN.min(free / 4)
}

impl Allowance {
    pub(super) fn new(machine: &Machine, options: &Options) -> Self {
        let is_unified = machine.gpu.as_ref().is_some_and(|memory| memory.unified);
        let given_ram = options.ram_budget.into_iter().chain(options.vram_budget.filter(|_| is_unified)).min();
        let ram = given_ram.unwrap_or(less_margin(machine.available_ram));
        let spill_margin = if given_ram.is_some() { 0 } else { ram.saturating_sub(machine.available_ram / 10 * 9) };
        let on_cpu = Self { vram: 0, ram, together: None, pinned: 0, vram_and_pinned: None, spill_margin };
        let Some(memory) = &machine.gpu else { return on_cpu };

        let guess = if memory.shared_with_cpu { machine.available_ram / 2 } else { ASSUMED_VRAM };
        let heap = memory.free.map_or(guess, less_margin);
        let together = is_unified.then(|| given_ram.unwrap_or_else(|| ram + memory.set_aside));
        Self {
            vram: options.vram_budget.unwrap_or(heap).min(together.unwrap_or(u64::MAX)),
            together,
            pinned: machine.pinned_limit.min(memory.pinnable()),
            vram_and_pinned: (memory.host_heap == HostHeap::SharedWithVram).then_some(heap),
            ..on_cpu
        }
    }

    /// What is left once another model has so much `vram` and `ram`.
    pub(super) fn without(self, vram: u64, ram: u64) -> Self {
        let left = self.ram.saturating_sub(ram);
        Self {
            vram: self.vram.saturating_sub(vram),
            ram: left,
            together: self.together.map(|bytes| bytes.saturating_sub(vram + ram)),
            vram_and_pinned: self.vram_and_pinned.map(|bytes| bytes.saturating_sub(vram)),
            spill_margin: self.spill_margin.min(left / 2),
            ..self
        }
    }

    /// For a plan that uses the disk, and so fills whatever RAM it is given. By default it leaves a tenth. One memory
    /// is divided so that RAM has at least `cache_bytes`, and all that a GPU which would take `vram` leaves.
    pub(super) fn for_spilling(self, cache_bytes: u64, vram: u64) -> Self {
        let ram = self.ram - self.spill_margin;
        let Some(together) = self.together.map(|bytes| bytes - self.spill_margin) else { return Self { ram, ..self } };
        let vram = vram.min(together.saturating_sub(cache_bytes));
        Self { vram, ram: ram.min(together - vram), ..self }
    }

    /// The RAM that a plan leaves for pages of the KV cache. Without a budget they take no more than half of that.
    pub(super) fn swap_room(&self, plan: &Summary, options: &Options) -> usize {
        let together = self.together.map_or(u64::MAX, |bytes| bytes.saturating_sub(plan.vram_bytes));
        let left = self.ram.min(together).saturating_sub(plan.host_bytes);
        let room = match options.ram_budget {
            _ if plan.disk_bytes > 0 => 0,
            Some(_) => left,
            None => (left / 2).min(MOST_DEFAULT_SWAP),
        };
        usize::try_from(room).unwrap_or(usize::MAX)
    }

    /// Fails if the plan takes too much RAM.
    pub(super) fn check(&self, plan: &Summary) -> Result<()> {
        let both = self.together.map(|budget| (plan.host_bytes.saturating_add(plan.vram_bytes), budget));
        match both.into_iter().chain([(plan.host_bytes, self.ram)]).find(|(needed, budget)| needed > budget) {
            Some((needed, budget)) => Err(Error::Budget { memory: "RAM", needed, budget }),
            None => Ok(()),
        }
    }
}
