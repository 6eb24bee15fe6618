//! Causal attention with grouped queries, over a cache that is cut into pages of positions.

mod page;
mod tree_mask;

use std::cell::RefCell;
use std::ops::Range;

use self::page::{MAX_HEADS, PAGE, PageLayout, Reader};
pub(crate) use self::tree_mask::TreeMask;
use super::disjoint::Tile;
use super::kernels::Kernels;
use super::memory::Aligned;
use super::prefetch::Upcoming;
use super::stages::{Stage, piece};
use super::{Disjoint, Pool};
use crate::model::{AttentionSpec, CacheType, MAX_HEAD_SIZE};

/// One layer's part of every page of a pool.
pub(crate) struct LayerCache {
    /// `[kv_head][page]`
    bytes: Aligned<u8>,
    spec: AttentionSpec,
    layout: PageLayout,
}

impl LayerCache {
    pub(crate) fn new(spec: AttentionSpec, pages: usize, cache_type: CacheType) -> Self {
        let layout = PageLayout { cache_type, head_size: spec.head_size };
        Self { bytes: Aligned::new(spec.kv_heads * pages * layout.page_bytes()), spec, layout }
    }

    /// Each head's part of a page.
    pub(crate) fn page_parts(&mut self, page: u32) -> impl Iterator<Item = &mut [u8]> {
        let (head_bytes, range) = (self.bytes.len() / self.spec.kv_heads, self.layout.page_range(page));
        self.bytes.chunks_mut(head_bytes).map(move |head| &mut head[range.clone()])
    }

    pub(crate) fn copy_page(&mut self, from: u32, to: u32) {
        let head_bytes = self.bytes.len() / self.spec.kv_heads;
        for head in self.bytes.chunks_mut(head_bytes) {
            head.copy_within(self.layout.page_range(from), self.layout.page_range(to).start);
        }
    }

    /// Moves the keys and values of the row at this `place`, and of its ancestors, to their positions in their text.
    pub(crate) fn keep_path(&mut self, page_table: &[u32], place: usize, mask: TreeMask) {
        let (head_bytes, layout) = (self.bytes.len() / self.spec.kv_heads, self.layout);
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

/// Where some rows of one sequence go in the cache, and what they see there.
#[derive(Clone, Copy)]
pub(crate) struct Places<'a> {
    /// The page for each run of places.
    pub page_table: &'a [u32],
    /// The first row's place.
    pub first: usize,
    /// Gives the mask of the row with this index.
    pub mask: &'a (dyn Fn(usize) -> TreeMask + Sync),
    /// The masks of sparse attention, `[token][page]`. A bit is set for each position of the page that the token attends to.
    pub visible: Option<&'a [u64]>,
}

/// Rotates the queries and keys of some tokens, adds their keys and values to the cache, and attends.
///
/// `qkv` is `[token][projected_width]`, `rotations` is `[token][head_size / 2]` of `[cos, sin]`, and
/// `out` is `[token][query_width]`.
#[allow(unsafe_code)]
pub(crate) fn attend(
    pool: &Pool,
    cache: &mut LayerCache,
    places: Places,
    qkv: &mut [f32],
    rotations: &[[f32; 2]],
    out: &mut [f32],
) {
    let Places { page_table, first: position, .. } = places;
    let spec @ AttentionSpec { heads, kv_heads, head_size, .. } = cache.spec;
    let (query_width, kv_width, layout) = (spec.query_width(), spec.kv_width(), cache.layout);
    let (pitch, window) = (spec.projected_width(), spec.window.unwrap_or(usize::MAX));
    let tokens = qkv.len() / pitch;

    // Heads of one group share their reads of the cache, unless that would leave threads idle.
    let group = heads / kv_heads;
    let together = (tokens * heads / pool.threads()).clamp(1, group.min(MAX_HEADS));
    let passes = group.div_ceil(together);
    let head_bytes = cache.bytes.len() / kv_heads;
    let (bytes, qkv, out) = (Disjoint::new(&mut cache.bytes), Disjoint::new(qkv), Disjoint::new(out));
    let head_range = |kv_head: usize| kv_head * head_bytes..(kv_head + 1) * head_bytes;

    let append_head = |kv_head: usize| {
        for token in 0..tokens {
            let part = |start: usize, len: usize| {
                token * pitch + start + kv_head * len..token * pitch + start + (kv_head + 1) * len
            };
            // SAFETY: in this stage, one task has a group's queries, key and value, and its part of the cache.
            let (queries, key, value, pages) = unsafe {
                (
                    qkv.slice(part(0, group * head_size)),
                    qkv.slice(part(query_width, head_size)),
                    qkv.read(part(query_width + kv_width, head_size)),
                    bytes.slice(head_range(kv_head)),
                )
            };
            if spec.has_rope {
                let rotations = &rotations[token * head_size / 2..][..head_size / 2];
                for query in queries.chunks_exact_mut(head_size) {
                    rotate(query, rotations);
                }
                rotate(key, rotations);
            }
            let page = &mut pages[layout.page_range(page_table[(position + token) / PAGE])];
            layout.store(page, (position + token) % PAGE, key, value);
        }
    };
    let attend_heads = |item: usize| {
        let (kv_head, token, pass) = (item / passes / tokens, item / passes % tokens, item % passes);
        let (within, first) = (piece(pass, together, group), kv_head * group);
        let part = |start: usize| start + (first + within.start) * head_size..start + (first + within.end) * head_size;
        // SAFETY: this stage writes only outputs, and one task has these heads of this token.
        let (queries, pages, out) = unsafe {
            (qkv.read(part(token * pitch)), bytes.read(head_range(kv_head)), out.slice(part(token * query_width)))
        };
        let (place, mask) = (position + token, (places.mask)(token));
        let end = place + 1 - mask.hidden();
        let visible = end.saturating_sub(window)..end;
        // Later tokens find the pages in the processor's cache.
        let prefetches = token == 0;
        let selected = places.visible.map(|all| &all[token * (all.len() / tokens)..]);
        let pages = Pages { layout, bytes: pages, table: page_table, visible: selected, place, mask };
        Reader::with(layout, queries, |reader| attend_over(&pages, visible, reader, out, prefetches));
        if spec.has_gate {
            // SAFETY: nothing writes the gates.
            let gates = unsafe { qkv.read(part(token * pitch + spec.qkv_width())) };
            for (out, gate) in out.iter_mut().zip(gates) {
                *out /= 1.0 + (-gate).exp();
            }
        }
    };
    let stages = [Stage::new(kv_heads), Stage::new(kv_heads * tokens * passes)];
    pool.run_stages(&stages, &|task| match task.stage {
        0 => append_head(task.item),
        _ => attend_heads(task.item),
    });
}

pub(super) fn rotate(head: &mut [f32], rotations: &[[f32; 2]]) {
    for ([x, y], [cos, sin]) in head.as_chunks_mut().0.iter_mut().zip(rotations) {
        (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
    }
}

/// One head's pages, as the row at some `place` sees them.
struct Pages<'a> {
    layout: PageLayout,
    bytes: &'a [u8],
    table: &'a [u32],
    /// This token's masks of sparse attention, one for each page. A bit is set for each position that it attends to.
    visible: Option<&'a [u64]>,
    place: usize,
    mask: TreeMask,
}

thread_local! {
    /// A page as it would be if a tree held only one row's path.
    static PATH_PAGE: RefCell<Option<Aligned<u8>>> = const { RefCell::new(None) };
}

impl Pages<'_> {
    fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.layout.page_range(self.table[index])]
    }

    fn visible(&self, index: usize) -> u64 {
        self.visible.map_or(u64::MAX, |visible| visible[index])
    }

    /// Lends a page with the row's ancestors at their own positions. Its sums then have the order, and so the bits, that they
    /// would have with no tree.
    fn with_path(&self, index: usize, read: impl FnOnce(&[u8])) {
        let mut displaced = self.mask.displaced(self.place).filter(|(_, to)| to / PAGE == index).peekable();
        if displaced.peek().is_none() {
            return read(self.get(index));
        }
        PATH_PAGE.with_borrow_mut(|scratch| {
            let bytes = self.layout.page_bytes();
            scratch.take_if(|page| page.len() < bytes);
            let page = &mut scratch.get_or_insert_with(|| Aligned::new(bytes))[..bytes];
            page.copy_from_slice(self.get(index));
            for (from, to) in displaced {
                self.layout.for_position_parts(from, to, |part, start| {
                    page[start..][..part.len()].copy_from_slice(&self.get(from / PAGE)[part]);
                });
            }
            read(page);
        });
    }
}

/// Attends to some `positions`, keeping a running softmax from page to page.
fn attend_over(pages: &Pages, positions: Range<usize>, reader: &mut Reader<'_>, out: &mut [f32], prefetches: bool) {
    let layout = pages.layout;
    let (kernels, head_size, pitch) = (Kernels::best(), layout.head_size, layout.pitch());
    let (heads, scale) = (out.len() / head_size, (head_size as f32).sqrt().recip());
    let (mut scores, mut sums) = ([0.0; MAX_HEADS * PAGE], [0.0; MAX_HEADS * MAX_HEAD_SIZE]);
    let (mut peaks, mut totals) = ([f32::MIN; MAX_HEADS], [0.0; MAX_HEADS]);
    let mut sums = Tile::new(&mut sums, heads, pitch, pitch);
    let end = positions.end.div_ceil(PAGE);

    for index in (positions.start / PAGE..end).filter(|&index| pages.visible(index) != 0) {
        let upcoming = &mut Upcoming::default();
        if prefetches {
            upcoming.push(&pages.get(index)[layout.key_bytes()..]);
            if index + 1 < end && pages.visible(index + 1) != 0 {
                upcoming.push(&pages.get(index + 1)[..layout.key_bytes()]);
            }
        }
        let visible = pages.visible(index);
        let used = piece(index, PAGE, positions.end).len().min(visible.ilog2() as usize + 1);
        pages.with_path(index, |page| {
            let mut weights = Tile::new(&mut scores, heads, PAGE, PAGE);
            reader.scores(page, used, &mut weights, upcoming);
            for head in 0..heads {
                let (weights, old_peak) = (weights.line(head), peaks[head]);
                weights[..positions.start.saturating_sub(index * PAGE)].fill(f32::NEG_INFINITY);
                weights[used..].fill(f32::NEG_INFINITY);
                if visible != u64::MAX {
                    for (offset, weight) in weights.iter_mut().enumerate() {
                        *weight = if visible >> offset & 1 == 1 { *weight } else { f32::NEG_INFINITY };
                    }
                }
                let total = (kernels.exponentiate)(weights, scale, &mut peaks[head]);
                if peaks[head] != old_peak {
                    let shrink = (old_peak - peaks[head]).exp();
                    sums.line(head).iter_mut().for_each(|sum| *sum *= shrink);
                    totals[head] *= shrink;
                }
                totals[head] += total;
            }
            reader.add_values(page, used, &scores, &mut sums, upcoming);
        });
    }
    for (head, out) in out.chunks_exact_mut(head_size).enumerate() {
        let share = totals[head].recip();
        out.iter_mut().zip(sums.line(head)).for_each(|(out, sum)| *out = *sum * share);
    }
}
