//! How large the KV cache is: its pools of pages, and the swap space that holds pages in RAM.

use super::{Machine, Options, SideBySide};
use crate::format::block::GROUP;
use crate::model::{AttentionSpec, CacheType, Config};

/// The positions in a page.
pub(crate) const PAGE_TOKENS: usize = 64;
/// Layers with a sliding window have a pool of their own, so that the pages behind the window can be freed.
pub(crate) const POOLS: usize = 2;
const FULL_POOL: usize = 0;
const WINDOW_POOL: usize = 1;

/// How many sequences can have their windows in that pool at once.
const WINDOWS: usize = 4;
/// The swap space holds at most this many contexts.
const SWAPPED_CONTEXTS: usize = 16;

/// A page of a pool has a part in each of the pool's layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PoolSize {
    /// 0 if no layer uses the pool.
    pub pages: usize,
    /// How many more pages may wait in RAM.
    pub swap_slots: usize,
    /// The most positions that a token sees in any of the pool's layers, or `None` for all.
    pub window: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct CacheLayout {
    pub cache_type: CacheType,
    /// The most tokens in a sequence.
    pub context: usize,
    pub pools: [PoolSize; POOLS],
    pub layers: Vec<LayerPages>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerPages {
    pub pool: usize,
    /// The size of this layer's part of a page.
    pub page_bytes: usize,
}

/// The bytes of one head's key, or value, at one position. The GPU reads them eight at a time.
pub(crate) fn cached_head_bytes(cache_type: CacheType, head_size: usize) -> usize {
    cache_type.head_bytes(head_size).next_multiple_of(8)
}

impl CacheLayout {
    /// `chunk` is the most tokens of a pass.
    pub(super) fn new(config: &Config, machine: &Machine, options: &Options, context: usize, chunk: usize) -> Self {
        // A trial goes back to the start of its text again and again.
        let (cache_type, frees_windows) = (options.cache_type, !options.is_trial());
        let SideBySide { sequences, tokens } = options.side_by_side;
        let pages = context.div_ceil(PAGE_TOKENS).max(sequences.saturating_mul(tokens.div_ceil(PAGE_TOKENS)));
        let longest_context = if options.context_grows { config.max_context } else { context };
        let mut pools = [PoolSize::default(); POOLS];
        let mut layers = Vec::new();
        for layer in &config.layers {
            let AttentionSpec { kv_heads, head_size, window, .. } = layer.attention();
            // The CPU's kernels read whole groups.
            let head_size = if machine.gpu.is_some() { head_size } else { head_size.next_multiple_of(GROUP) };
            let window = window.filter(|&window| frees_windows && window < longest_context);
            let pool = if window.is_some() { WINDOW_POOL } else { FULL_POOL };
            pools[pool].pages = pages;
            pools[pool].window = pools[pool].window.max(window);
            layers.push(LayerPages {
                pool,
                page_bytes: PAGE_TOKENS * 2 * kv_heads * cached_head_bytes(cache_type, head_size),
            });
        }
        let pool = &mut pools[WINDOW_POOL];
        if let Some(window) = pool.window {
            // Neither end of a window and its chunk need fall on the edge of a page.
            pool.pages = pool.pages.min(WINDOWS.max(sequences) * ((window + chunk).div_ceil(PAGE_TOKENS) + 1));
        }
        Self { cache_type, context, pools, layers }
    }

    /// The entries in a sequence's page table.
    pub(crate) fn table_length(&self) -> usize {
        self.context.div_ceil(PAGE_TOKENS)
    }

    /// The size of a page of every pool together.
    pub(crate) fn page_bytes(&self) -> usize {
        self.layers.iter().map(|layer| layer.page_bytes).sum()
    }

    pub(crate) fn layer_bytes(&self, layer: usize) -> usize {
        let LayerPages { pool, page_bytes } = self.layers[layer];
        self.pools[pool].pages.saturating_mul(page_bytes)
    }

    pub(super) fn largest_layer_bytes(&self) -> usize {
        (0..self.layers.len()).map(|layer| self.layer_bytes(layer)).max().unwrap_or(0)
    }

    pub(super) fn bytes(&self) -> usize {
        (0..self.layers.len()).map(|layer| self.layer_bytes(layer)).fold(0, usize::saturating_add)
    }

    /// Gives the pools as much swap space as `room` bytes of RAM hold, and returns the most that they can take.
    pub(super) fn add_swap(&mut self, room: usize) -> usize {
        let page_bytes = self.page_bytes();
        // One more page passes between the GPU and the swap space.
        let slots = (room / page_bytes).saturating_sub(1).min(SWAPPED_CONTEXTS.saturating_mul(self.table_length()));
        for pool in self.pools.iter_mut().filter(|pool| pool.pages > 0) {
            pool.swap_slots = slots;
        }
        if slots == 0 { 0 } else { (slots + 1) * page_bytes }
    }
}
