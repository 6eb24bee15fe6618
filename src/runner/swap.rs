//! The pages of the KV cache, and the recurrent states, that wait in RAM.

use super::backend::Backend;
use crate::Result;
use crate::cpu::Pool;
use crate::kv::Transfer;
use crate::plan::{CacheSizes, STATE_POOL};

/// `[pool][slot]`. A slot takes no memory until it is first used.
#[derive(Default)]
pub(super) struct SwapSpace([Vec<Vec<u8>>; STATE_POOL + 1]);

impl SwapSpace {
    /// Frees the slots that pools of these `sizes` do not have.
    pub(super) fn shrink_to(&mut self, sizes: CacheSizes) {
        for (slots, size) in self.0.iter_mut().zip(sizes.pools.into_iter().chain([sizes.states])) {
            slots.truncate(size.swap_slots);
        }
    }

    pub(super) fn carry_out(&mut self, transfer: Transfer, backend: &mut dyn Backend, threads: &Pool) -> Result<()> {
        match transfer {
            Transfer::Copy { pool, from, to } => backend.copy_page(pool, from, to),
            Transfer::SwapOut { pool, page, slot } => {
                let slots = &mut self.0[pool];
                slots.resize_with(slots.len().max(slot as usize + 1), Vec::new);
                backend.read_page(pool, page, &mut slots[slot as usize], threads)
            }
            Transfer::SwapIn { pool, slot, page } => {
                backend.write_page(pool, page, &self.0[pool][slot as usize], threads)
            }
        }
    }
}
