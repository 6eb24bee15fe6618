//! Causal attention with grouped queries, over an f16 cache.
//!
//! The cache is cut into pages of positions. A page holds its keys by dimension and its values by
//! position, so that scores and outputs are both scaled row sums, with nothing to add across a vector.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::disjoint::Tile;
use super::kernels::{Factors, Kernels};
use super::memory::Aligned;
use super::prefetch::Upcoming;
use super::stages::{Stage, piece};
use super::{Disjoint, Pool, Rows, Write};
use crate::format::block::{Format, GROUP};
use crate::model::Description;

/// Positions in a page.
const PAGE: usize = 64;
const MAX_HEAD_SIZE: usize = 256;
/// Query heads that share one pass over the cache.
const MAX_HEADS: usize = 4;

/// One layer's keys and values.
pub(crate) struct KvCache {
    /// `[kv_head][page]`, each page being keys `[head_size][PAGE]`, then values `[PAGE][value_pitch]`.
    halves: Aligned<f16>,
    layout: Layout,
    context: usize,
}

#[derive(Clone, Copy)]
struct Layout {
    head_size: usize,
    value_pitch: usize,
    pages: usize,
}

impl Layout {
    fn page_len(self) -> usize {
        PAGE * (self.head_size + self.value_pitch)
    }

    fn head_len(self) -> usize {
        self.pages * self.page_len()
    }
}

impl KvCache {
    pub(crate) fn new(description: &Description, context: usize) -> Self {
        let head_size = description.head_size;
        let layout =
            Layout { head_size, value_pitch: head_size.next_multiple_of(GROUP), pages: context.div_ceil(PAGE) };
        Self { halves: Aligned::new(description.kv_heads * layout.head_len()), layout, context }
    }
}

/// Rotates the queries and keys of tokens from `position` on, adds their keys and values to the cache, and attends.
///
/// `qkv` is `[token][query_width + 2 kv_width]`, `rotations` is `[token][head_size / 2]` of `[cos, sin]`, and
/// `out` is `[token][query_width]`. What the cache held from `position` on is forgotten.
#[allow(unsafe_code)]
pub(crate) fn attend(
    pool: &Pool,
    description: &Description,
    cache: &mut KvCache,
    qkv: &mut [f32],
    rotations: &[[f32; 2]],
    position: usize,
    out: &mut [f32],
) {
    let Description { heads, kv_heads, head_size, .. } = *description;
    let (query_width, kv_width, layout) = (description.query_width(), description.kv_width(), cache.layout);
    let pitch = query_width + 2 * kv_width;
    let tokens = qkv.len() / pitch;
    assert!(position + tokens <= cache.context, "the cache has room for every token");

    // Heads of one group share their reads of the cache, unless that would leave threads idle.
    let group = heads / kv_heads;
    let together = (tokens * heads / pool.threads()).clamp(1, group.min(MAX_HEADS));
    let passes = group.div_ceil(together);
    let (halves, qkv, out) = (Disjoint::new(&mut cache.halves), Disjoint::new(qkv), Disjoint::new(out));
    let head_range = |kv_head: usize| kv_head * layout.head_len()..(kv_head + 1) * layout.head_len();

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
                    halves.slice(head_range(kv_head)),
                )
            };
            let rotations = &rotations[token * head_size / 2..][..head_size / 2];
            queries.chunks_exact_mut(head_size).for_each(|query| rotate(query, rotations));
            rotate(key, rotations);
            append(layout, pages, position + token, key, value);
        }
    };
    let attend_heads = |item: usize| {
        let (kv_head, token, pass) = (item / passes / tokens, item / passes % tokens, item % passes);
        let (within, first) = (piece(pass, together, group), kv_head * group);
        let part = |start: usize| start + (first + within.start) * head_size..start + (first + within.end) * head_size;
        // SAFETY: this stage writes only outputs, and one task has these heads of this token.
        let (queries, pages, out) = unsafe {
            (qkv.read(part(token * pitch)), halves.read(head_range(kv_head)), out.slice(part(token * query_width)))
        };
        // Later tokens find the pages in the processor's cache.
        let mut upcoming = Upcoming::default();
        if token == 0 {
            upcoming.push(bytemuck::cast_slice(&pages[head_size * PAGE..(position / PAGE + 1) * layout.page_len()]));
        }
        attend_over(layout, pages, position + token + 1, queries, out, &mut upcoming);
    };
    let stages = [Stage::new(kv_heads), Stage::new(kv_heads * tokens * passes)];
    pool.run_stages(&stages, &mut || (), &|task| match task.stage {
        0 => append_head(task.item),
        _ => attend_heads(task.item),
    });
}

fn rotate(head: &mut [f32], rotations: &[[f32; 2]]) {
    for ([x, y], [cos, sin]) in head.as_chunks_mut().0.iter_mut().zip(rotations) {
        (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
    }
}

fn append(layout: Layout, pages: &mut [f16], position: usize, key: &[f32], value: &[f32]) {
    let page = &mut pages[position / PAGE * layout.page_len()..][..layout.page_len()];
    let (keys, values) = page.split_at_mut(layout.head_size * PAGE);
    let halves = &mut [f16::ZERO; MAX_HEAD_SIZE][..key.len()];
    halves.convert_from_f32_slice(key);
    for (dimension, half) in keys.as_chunks_mut::<PAGE>().0.iter_mut().zip(halves) {
        dimension[position % PAGE] = *half;
    }
    values[position % PAGE * layout.value_pitch..][..value.len()].convert_from_f32_slice(value);
}

/// Attends to the first `positions` of one head's `pages`, keeping a running softmax from page to page.
fn attend_over(
    layout: Layout,
    pages: &[f16],
    positions: usize,
    queries: &[f32],
    out: &mut [f32],
    upcoming: &mut Upcoming,
) {
    fn half_rows(halves: &[f16], rows: usize, columns: usize) -> Rows<'_> {
        Rows { bytes: bytemuck::cast_slice(halves), format: Format::F16, columns, rows, stride: 2 * columns }
    }
    let (kernels, Layout { head_size, value_pitch, .. }) = (Kernels::best(), layout);
    let (heads, scale) = (queries.len() / head_size, (head_size as f32).sqrt().recip());
    let (mut scores, mut sums) = ([0.0; MAX_HEADS * PAGE], [0.0; MAX_HEADS * MAX_HEAD_SIZE]);
    let (mut peaks, mut totals) = ([f32::MIN; MAX_HEADS], [0.0; MAX_HEADS]);
    let mut sums = Tile::new(&mut sums, heads, value_pitch, value_pitch);
    let pages = &pages[..positions.div_ceil(PAGE) * layout.page_len()];

    for (index, page) in pages.chunks_exact(layout.page_len()).enumerate() {
        let used = piece(index, PAGE, positions).len();
        let (keys, values) = page.split_at(head_size * PAGE);
        let mut weights = Tile::new(&mut scores, heads, PAGE, PAGE);
        let queries = Factors { values: queries, pitch: head_size };
        (kernels.sums)(half_rows(keys, head_size, PAGE).all(), 0, queries, &mut weights, Write::Store, upcoming);
        for head in 0..heads {
            let (weights, old_peak) = (weights.line(head), peaks[head]);
            weights[used..].fill(f32::NEG_INFINITY);
            let total = (kernels.exponentiate)(weights, scale, &mut peaks[head]);
            if peaks[head] != old_peak {
                let shrink = (old_peak - peaks[head]).exp();
                sums.line(head).iter_mut().for_each(|sum| *sum *= shrink);
                totals[head] *= shrink;
            }
            totals[head] += total;
        }
        let weights = Factors { values: &scores, pitch: PAGE };
        (kernels.sums)(half_rows(values, used, value_pitch).all(), 0, weights, &mut sums, Write::Add, upcoming);
    }
    for (head, out) in out.chunks_exact_mut(head_size).enumerate() {
        let share = totals[head].recip();
        out.iter_mut().zip(sums.line(head)).for_each(|(out, sum)| *out = *sum * share);
    }
}
