//! One layer's keys and values.

use super::TreeMask;
use super::page::{PAGE, PageLayout};
use crate::cpu::memory::Aligned;
use crate::model::{AttentionSpec, CacheType, KvSource};

/// One layer's part of every page of a pool.
pub(crate) struct LayerCache {
    /// `[kv_head][page]`
    pub(super) bytes: Aligned<u8>,
    kv_heads: usize,
    pub(super) layout: PageLayout,
}

impl LayerCache {
    pub(crate) fn new(spec: AttentionSpec, pages: usize, cache_type: CacheType) -> Self {
        let layout = PageLayout { cache_type, head_size: spec.head_size, has_values: spec.kv_source == KvSource::Own };
        Self { bytes: Aligned::new(spec.kv_heads * pages * layout.page_bytes()), kv_heads: spec.kv_heads, layout }
    }

    /// Each head's part of a page.
    pub(crate) fn page_parts(&mut self, page: u32) -> impl Iterator<Item = &mut [u8]> {
        let (head_bytes, range) = (self.bytes.len() / self.kv_heads, self.layout.page_range(page));
        self.bytes.chunks_mut(head_bytes).map(move |head| &mut head[range.clone()])
    }

    pub(crate) fn copy_page(&mut self, from: u32, to: u32) {
        let head_bytes = self.bytes.len() / self.kv_heads;
        for head in self.bytes.chunks_mut(head_bytes) {
            head.copy_within(self.layout.page_range(from), self.layout.page_range(to).start);
        }
    }

    /// Moves the keys and values of the row at this `place`, and of its ancestors, to their positions in their text.
    pub(crate) fn keep_path(&mut self, page_table: &[u32], place: usize, mask: TreeMask) {
        let (head_bytes, layout) = (self.bytes.len() / self.kv_heads, self.layout);
        for head in self.bytes.chunks_mut(head_bytes) {
            for (from, to) in mask.displaced(place) {
                let [source, target] = [from, to].map(|it| layout.page_range(page_table[it / PAGE]).start);
                layout.for_position_parts(from, to, |part, start| {
                    head.copy_within(source + part.start..source + part.end, target + start);
                });
            }
        }
    }
}
