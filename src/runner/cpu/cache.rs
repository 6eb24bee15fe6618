//! What a layer remembers of its sequences, whatever its mixer.

use crate::cpu::{LayerCache, LayerStates};
use crate::model::{Config, LayerSpec};
use crate::plan::CacheLayout;

pub(super) enum MixerCache {
    Pages(LayerCache),
    /// Recurrent states, or any further [`CachePart`](crate::plan::CachePart). They are empty in a layer that remembers nothing.
    States(LayerStates),
}

impl MixerCache {
    /// The cache for the entry at `index` of the layout's layers.
    pub(super) fn new(config: &Config, layout: &CacheLayout, index: usize) -> Self {
        let pages = layout.layer_pages(index);
        match config.layers.get(index).and_then(LayerSpec::attention) {
            Some(spec) if spec.appended_heads() > 0 => Self::Pages(LayerCache::new(spec, pages, layout.cache_type)),
            _ => Self::States(LayerStates::new(layout.layers[index].page_bytes / size_of::<f32>(), pages)),
        }
    }

    pub(super) fn floats(&mut self) -> &mut LayerStates {
        let Self::States(floats) = self else { unreachable!("only attention's keys and values are not floats") };
        floats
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
