//! What a layer remembers of its sequences, whatever its mixer.

use crate::cpu::{LayerCache, LayerStates};
use crate::model::{CacheType, Mixer};

pub(super) enum MixerCache {
    Pages(LayerCache),
    States(LayerStates),
}

impl MixerCache {
    pub(super) fn new(mixer: Mixer, pages: usize, cache_type: CacheType) -> Self {
        match mixer {
            Mixer::Attention(spec) => Self::Pages(LayerCache::new(spec, pages, cache_type)),
            Mixer::DeltaNet(spec) => Self::States(LayerStates::new(spec, pages)),
        }
    }

    pub(super) fn copy_page(&mut self, from: u32, to: u32) {
        match self {
            Self::Pages(cache) => cache.copy_page(from, to),
            Self::States(states) => states.copy_page(from, to),
        }
    }

    /// Calls `visit` with each run of bytes that belongs to a page, always in the same order.
    pub(super) fn for_page_parts(&mut self, page: u32, mut visit: impl FnMut(&mut [u8])) {
        match self {
            Self::Pages(cache) => cache.page_parts(page).for_each(visit),
            Self::States(states) => visit(bytemuck::cast_slice_mut(states.page(page))),
        }
    }
}
