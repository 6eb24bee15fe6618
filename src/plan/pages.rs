//! How large the KV cache is: its pools of pages, its recurrent states, and the swap space that holds either in RAM.

use super::{GEMV_TOKENS, MAX_SEGMENTS, Machine, Options, SideBySide};
use crate::format::block::GROUP;
use crate::model::{AttentionSpec, CacheType, Config, IndexerSpec, Mixer, NgramSpec};
use crate::{Error, Result};

/// The positions in a page.
pub(crate) const PAGE_TOKENS: usize = 64;
/// Layers with a sliding window have a pool of their own, so that the pages behind the window can be freed.
pub(crate) const POOLS: usize = 2;
const FULL_POOL: usize = 0;
const WINDOW_POOL: usize = 1;
/// Recurrent states are stored and moved as the pages of one more pool, which has no page table. Each is one "page".
pub(crate) const STATE_POOL: usize = POOLS;

/// The most sequences that have room for their windows in that pool, unless more replies are asked for.
const WINDOWS: usize = 4;
/// The swap space holds at most this many contexts.
const SWAPPED_CONTEXTS: usize = 16;
/// The recurrent states that the CPU back end has room for, and the most that the swap space holds.
pub(super) const CPU_STATES: usize = 4;
const SWAPPED_STATES: usize = 32;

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

/// How much the cache holds of each kind.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CacheSizes {
    pub pools: [PoolSize; POOLS],
    pub states: PoolSize,
}

#[derive(Clone, Debug)]
pub(crate) struct CacheLayout {
    pub cache_type: CacheType,
    /// The most tokens in a sequence.
    pub context: usize,
    pub pools: [PoolSize; POOLS],
    /// The size of [`STATE_POOL`]. Each open sequence takes one of its pages.
    pub states: PoolSize,
    /// The part of each layer's mixer, in order. Any other parts follow, and each counts as one more layer here.
    pub layers: Vec<LayerPages>,
    /// What each of those further parts is.
    parts: Vec<CachePart>,
}

/// What a layer remembers of a sequence, beside its mixer's keys and values or state. The number is the layer's.
///
/// The parts that belong to the recurrent state are rings, indexed by position. Each has [`GEMV_TOKENS`] places to spare, so
/// the rows of a tentative pass overwrite nothing that is still needed, and nothing has to be undone if they are rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CachePart {
    /// The indexer's key of each whole block, as f32. A block lies in the page of its last position.
    BlockKeys(usize),
    /// A ring of the indexer's last keys, each with its rotations. It holds those of the unfinished block.
    OpenBlock(usize),
    /// A ring of the last inputs of the n-grams' convolution.
    NgramHistory(usize),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerPages {
    pub pool: usize,
    /// The size of this layer's part of a page. It is 0 if the layer shares another's cache, or has no mixer.
    pub page_bytes: usize,
}

/// The bytes of one head's key, or value, at one position. The GPU reads them eight at a time.
pub(crate) fn cached_head_bytes(cache_type: CacheType, head_size: usize) -> usize {
    cache_type.head_bytes(head_size).next_multiple_of(8)
}

fn state_bytes(mixer: Mixer) -> usize {
    size_of::<f32>() * mixer.state_floats()
}

/// The most blocks of an indexer that end in one page.
pub(crate) fn blocks_in_page(indexer: IndexerSpec) -> usize {
    PAGE_TOKENS.div_ceil(indexer.block_tokens)
}

/// The positions in the ring of a [`CachePart::OpenBlock`].
pub(crate) fn open_block_places(indexer: IndexerSpec) -> usize {
    indexer.block_tokens - 1 + GEMV_TOKENS
}

/// The size of a sequence's [`CachePart::OpenBlock`].
pub(crate) fn open_block_floats(indexer: IndexerSpec) -> usize {
    open_block_places(indexer) * 2 * indexer.head_size
}

/// The positions in the ring of a [`CachePart::NgramHistory`].
pub(crate) fn ngram_history_places(ngrams: NgramSpec) -> usize {
    ngrams.reach() + GEMV_TOKENS
}

/// The parts of the cache that follow those of the mixers.
fn further_parts(config: &Config, is_on_gpu: bool) -> Vec<(CachePart, LayerPages)> {
    let floats = |pool, floats: usize| LayerPages { pool, page_bytes: size_of::<f32>() * floats };
    let mut parts = Vec::new();
    for (index, layer) in config.layers.iter().enumerate() {
        let Some(indexer) = layer.indexer() else { continue };
        // The CPU's kernels read whole groups.
        let key_floats = if is_on_gpu { indexer.head_size } else { indexer.head_size.next_multiple_of(GROUP) };
        parts.push((CachePart::BlockKeys(index), floats(FULL_POOL, blocks_in_page(indexer) * key_floats)));
        parts.push((CachePart::OpenBlock(index), floats(STATE_POOL, open_block_floats(indexer))));
    }
    if let Some(ngrams) = config.ngrams {
        parts.push((
            CachePart::NgramHistory(ngrams.layer),
            floats(STATE_POOL, ngram_history_places(ngrams) * config.streams_width()),
        ));
    }
    parts
}

/// How many recurrent states a GPU keeps: what a thirty-second of its `budget` holds, as far as one binding does. Two are the
/// least, so that a sequence has room for a checkpoint even with no swap space.
pub(super) fn states_within(config: &Config, budget: usize, binding_limit: usize) -> usize {
    let further = further_parts(config, true).into_iter().filter(|(_, pages)| pages.pool == STATE_POOL);
    let mixers = config.layers.iter().map(|layer| state_bytes(layer.mixer));
    let part_bytes: Vec<_> = mixers.chain(further.map(|(_, pages)| pages.page_bytes)).collect();
    let whole: usize = part_bytes.iter().sum();
    let bindable = binding_limit / part_bytes.into_iter().fold(1, usize::max);
    (budget / 32 / whole.max(1)).min(bindable).clamp(2, MAX_SEGMENTS)
}

/// What the planner has chosen for the cache.
#[derive(Clone, Copy)]
pub(super) struct CacheShape {
    pub context: usize,
    /// The most tokens of a pass.
    pub chunk: usize,
    /// The recurrent states to make room for, unless more sequences must run side by side.
    pub states: usize,
    /// The bytes that sliding windows may take, unless the sequences that must run need more.
    pub window_budget: usize,
}

impl CacheLayout {
    pub(super) fn new(config: &Config, machine: &Machine, options: &Options, shape: CacheShape) -> Self {
        let CacheShape { context, chunk, .. } = shape;
        // A trial goes back to the start of its text again and again.
        let (cache_type, frees_windows) = (options.cache_type, !options.is_trial());
        let SideBySide { sequences, tokens } = options.side_by_side;
        let pages = context.div_ceil(PAGE_TOKENS).max(sequences.saturating_mul(tokens.div_ceil(PAGE_TOKENS)));
        let longest_context = if options.context_grows { config.max_context } else { context };
        let mut pools = [PoolSize::default(); POOLS];
        let (mut states, mut layers) = (PoolSize::default(), Vec::new());
        for layer in &config.layers {
            let Some(spec @ AttentionSpec { head_size, window, .. }) = layer.attention() else {
                let pool = if layer.mixer.is_recurrent() { STATE_POOL } else { FULL_POOL };
                layers.push(LayerPages { pool, page_bytes: state_bytes(layer.mixer) });
                continue;
            };
            // The CPU's kernels read whole groups.
            let head_size = if machine.gpu.is_some() { head_size } else { head_size.next_multiple_of(GROUP) };
            let window = window.filter(|&window| frees_windows && window < longest_context);
            let pool = if window.is_some() { WINDOW_POOL } else { FULL_POOL };
            pools[pool].pages = pages;
            pools[pool].window = pools[pool].window.max(window);
            layers.push(LayerPages {
                pool,
                page_bytes: PAGE_TOKENS * spec.appended_heads() * cached_head_bytes(cache_type, head_size),
            });
        }
        let (parts, further): (Vec<_>, Vec<_>) = further_parts(config, machine.gpu.is_some()).into_iter().unzip();
        layers.extend(further);
        if layers.iter().any(|layer| layer.pool == STATE_POOL) {
            states.pages = shape.states.max(sequences);
        }
        let window_page_bytes: usize = layers.iter().filter(|it| it.pool == WINDOW_POOL).map(|it| it.page_bytes).sum();
        let pool = &mut pools[WINDOW_POOL];
        if let Some(window) = pool.window {
            // Neither end of a window need fall on the edge of a page. The sequences of a pass share one chunk.
            let window_pages = window.div_ceil(PAGE_TOKENS) + 2;
            let affordable = (shape.window_budget / window_page_bytes.max(1) / window_pages).clamp(1, WINDOWS);
            let in_windows = affordable.max(sequences).max(options.replies.unwrap_or(0)).saturating_mul(window_pages);
            pool.pages = pool.pages.min(in_windows.saturating_add(chunk.div_ceil(PAGE_TOKENS)));
        }
        Self { cache_type, context, pools, states, layers, parts }
    }

    /// Where a part that the model has lies among the `layers`.
    pub(crate) fn index_of(&self, part: CachePart) -> usize {
        let among_parts = self.parts.iter().position(|&own| own == part).expect("the cache has that part");
        self.layers.len() - self.parts.len() + among_parts
    }

    pub(crate) fn sizes(&self) -> CacheSizes {
        CacheSizes { pools: self.pools, states: self.states }
    }

    /// The pages of the pool that a layer belongs to.
    pub(crate) fn layer_pages(&self, layer: usize) -> usize {
        self.pools.get(self.layers[layer].pool).unwrap_or(&self.states).pages
    }

    /// The entries in a sequence's page table.
    pub(crate) fn table_length(&self) -> usize {
        self.context.div_ceil(PAGE_TOKENS)
    }

    /// The size of a page of keys and values in every pool together.
    pub(crate) fn page_bytes(&self) -> usize {
        (0..POOLS).map(|pool| self.pool_page_bytes(pool)).sum()
    }

    /// The size of the buffer through which pages and states leave a GPU. A state may pass through it a layer at a time.
    pub(crate) fn read_back_bytes(&self) -> usize {
        self.layers.iter().map(|layer| layer.page_bytes).fold(self.page_bytes(), usize::max)
    }

    pub(crate) fn pool_page_bytes(&self, pool: usize) -> usize {
        self.layers.iter().filter(|layer| layer.pool == pool).map(|layer| layer.page_bytes).sum()
    }

    pub(crate) fn layer_bytes(&self, layer: usize) -> usize {
        self.layer_pages(layer).saturating_mul(self.layers[layer].page_bytes)
    }

    pub(super) fn largest_layer_bytes(&self) -> usize {
        (0..self.layers.len()).map(|layer| self.layer_bytes(layer)).max().unwrap_or(0)
    }

    /// Fails if a GPU that binds `limit` bytes at a time cannot bind some layer's part of the cache.
    pub(super) fn check_bindings(&self, limit: usize) -> Result<()> {
        let too_large = (0..self.layers.len()).filter(|&layer| self.layer_bytes(layer) > limit);
        let Some(layer) = too_large.map(|layer| self.layers[layer]).max_by_key(|layer| layer.page_bytes) else {
            return Ok(());
        };
        let pages = limit / layer.page_bytes;
        Err(Error::InvalidInput(if layer.pool == STATE_POOL {
            let needed = self.states.pages;
            format!("this GPU can bind a layer's state for {pages} sequences, not {needed}: run fewer, or use the CPU")
        } else {
            let (longest, context) = (pages * PAGE_TOKENS, self.context);
            format!("this GPU can bind a layer's cache for {longest} tokens, not {context}: shorten the context")
        }))
    }

    pub(super) fn bytes(&self) -> usize {
        (0..self.layers.len()).map(|layer| self.layer_bytes(layer)).fold(0, usize::saturating_add)
    }

    /// Gives the pools as much swap space as `room` bytes of RAM hold, and returns the most that they can take. Recurrent
    /// states get up to half of it.
    pub(super) fn add_swap(&mut self, room: usize) -> usize {
        let (page_bytes, state_bytes) = (self.page_bytes(), self.pool_page_bytes(STATE_POOL));
        let room = room.saturating_sub(self.read_back_bytes());
        self.states.swap_slots = (room / 2).checked_div(state_bytes).unwrap_or(0).min(SWAPPED_STATES);
        let for_states = self.states.swap_slots * state_bytes;
        let slots = (room - for_states).checked_div(page_bytes).unwrap_or(0);
        let slots = slots.min(SWAPPED_CONTEXTS.saturating_mul(self.table_length()));
        for pool in self.pools.iter_mut().filter(|pool| pool.pages > 0) {
            pool.swap_slots = slots;
        }
        match for_states + slots * page_bytes {
            0 => 0,
            bytes => bytes + self.read_back_bytes(),
        }
    }
}
