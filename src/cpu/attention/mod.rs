//! Causal attention with grouped queries, over a cache that is cut into pages of positions.

mod cache;
mod page;
mod tree_mask;

use std::cell::RefCell;
use std::ops::Range;

pub(crate) use self::cache::LayerCache;
use self::page::{MAX_HEADS, PAGE, PageLayout, Reader};
pub(crate) use self::tree_mask::TreeMask;
use super::disjoint::Tile;
use super::kernels::Kernels;
use super::memory::Aligned;
use super::prefetch::Upcoming;
use super::stages::{Stage, piece};
use super::{Disjoint, Pool};
use crate::model::{AttentionSpec, KvSource, MAX_KEY_SIZE, RotationLayout};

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

/// A layer's table in some tokens' rows of rotations.
#[derive(Clone, Copy)]
pub(crate) struct Rotations<'a> {
    pub layout: RotationLayout,
    /// `[token][pitch]` of `[cos, sin]`.
    pub rows: &'a [[f32; 2]],
}

impl Rotations<'_> {
    /// A token's row, from the start of the table on.
    pub(super) fn of(&self, token: usize) -> &[[f32; 2]] {
        &self.rows[token * self.layout.pitch + self.layout.first_pair..]
    }

    fn rotate_query(&self, token: usize, query: &mut [f32]) {
        rotate(query, self.of(token));
        if self.layout.has_query_factor {
            let [factor, _] = self.of(token)[query.len() / 2];
            for value in query {
                *value *= factor;
            }
        }
    }
}

/// One layer's attention.
pub(crate) struct Attention<'a> {
    pub spec: AttentionSpec,
    pub rotations: Option<Rotations<'a>>,
    /// A score for each head, which counts in its softmax but has no value.
    pub sinks: Option<&'a [f32]>,
}

impl Attention<'_> {
    /// Rotates the queries and keys of some tokens, adds any keys and values of the layer's own to the cache, and attends.
    ///
    /// `qkv` is `[token][projected_width]`, and `out` is `[token][output_width]`.
    #[allow(unsafe_code)]
    pub(crate) fn run(&self, pool: &Pool, cache: &mut LayerCache, places: Places, qkv: &mut [f32], out: &mut [f32]) {
        let Places { page_table, first: position, .. } = places;
        let spec @ AttentionSpec { heads, kv_heads, head_size, .. } = self.spec;
        let (query_width, layout) = (spec.query_width(), cache.layout);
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
                if let Some(rotations) = &self.rotations {
                    // SAFETY: in this stage, one task has a group's queries, key and value, and its part of the cache.
                    for query in unsafe { qkv.slice(part(0, group * head_size)) }.chunks_exact_mut(head_size) {
                        rotations.rotate_query(token, query);
                    }
                }
                let value = match spec.kv_source {
                    // SAFETY: as above.
                    KvSource::Own => Some(unsafe { qkv.read(part(query_width + spec.kv_width(), head_size)) }),
                    KvSource::Keys { .. } => None,
                    KvSource::Layer(_) => continue,
                };
                // SAFETY: as above.
                let (key, pages) =
                    unsafe { (qkv.slice(part(query_width, head_size)), bytes.slice(head_range(kv_head))) };
                if let Some(rotations) = &self.rotations {
                    rotate(key, rotations.of(token));
                }
                let page = &mut pages[layout.page_range(page_table[(position + token) / PAGE])];
                layout.store(page, (position + token) % PAGE, key, value);
            }
        };
        let attend_heads = |item: usize| {
            let (kv_head, token, pass) = (item / passes / tokens, item / passes % tokens, item % passes);
            let within = piece(pass, together, group);
            let own = kv_head * group + within.start..kv_head * group + within.end;
            let part = |start: usize, size: usize| start + own.start * size..start + own.end * size;
            // SAFETY: this stage writes only outputs, and one task has these heads of this token.
            let (queries, pages, out) = unsafe {
                let out = out.slice(part(token * spec.output_width(), spec.value_size()));
                (qkv.read(part(token * pitch, head_size)), bytes.read(head_range(kv_head)), out)
            };
            let (place, mask) = (position + token, (places.mask)(token));
            let end = place + 1 - mask.hidden();
            let selected = places.visible.map(|all| &all[token * (all.len() / tokens)..]);
            // Later tokens find the pages in the processor's cache.
            let pages = Pages {
                layout,
                bytes: pages,
                table: page_table,
                visible: selected,
                place,
                mask,
                prefetches: token == 0,
            };
            Reader::with(layout, queries, |reader| {
                self.attend_over(&pages, end.saturating_sub(window)..end, own.clone(), reader, out);
            });
            if spec.has_gate {
                // SAFETY: nothing writes the gates.
                let gates = unsafe { qkv.read(part(token * pitch + spec.qkv_width(), head_size)) };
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

    /// Has some heads attend to some `positions`, keeping a running softmax from page to page.
    fn attend_over(
        &self,
        pages: &Pages,
        positions: Range<usize>,
        own_heads: Range<usize>,
        reader: &mut Reader<'_>,
        out: &mut [f32],
    ) {
        let layout = pages.layout;
        let (kernels, pitch) = (Kernels::best(), layout.pitch());
        let (heads, scale) = (own_heads.len(), self.spec.score_scale);
        let (mut scores, mut sums) = ([0.0; MAX_HEADS * PAGE], [0.0; MAX_HEADS * MAX_KEY_SIZE]);
        let (mut peaks, mut totals) = ([f32::MIN; MAX_HEADS], [0.0; MAX_HEADS]);
        if let Some(sinks) = self.sinks {
            peaks[..heads].copy_from_slice(&sinks[own_heads]);
            totals.fill(1.0);
        }
        let mut sums = Tile::new(&mut sums, heads, pitch, pitch);
        let end = positions.end.div_ceil(PAGE);

        for index in (positions.start / PAGE..end).filter(|&index| pages.visible(index) != 0) {
            let upcoming = &mut Upcoming::default();
            if pages.prefetches {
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
        for (head, out) in out.chunks_exact_mut(self.spec.value_size()).enumerate() {
            let share = totals[head].recip();
            out.iter_mut().zip(sums.line(head)).for_each(|(out, sum)| *out = *sum * share);
        }
    }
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
    /// Whether the pages are asked for ahead of their use.
    prefetches: bool,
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
