//! A page of the cache: one head's keys, then its values, for a run of positions.
//!
//! In f16, keys are `[head_size][PAGE]` and values `[PAGE][pitch]`, so that scores and outputs are both
//! scaled row sums, with nothing to add across a vector. In Q8_0, both are `[PAGE][pitch]`, each packed
//! as one long row of weights, and are widened to floats once for all the heads that read them.

use std::cell::RefCell;
use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::cpu::activations::{ActivationsView, QUAD};
use crate::cpu::disjoint::Tile;
use crate::cpu::kernels::{Factors, Kernels};
use crate::cpu::memory::Aligned;
use crate::cpu::prefetch::Upcoming;
use crate::cpu::{Rows, Write};
use crate::format::block::{Format, GROUP, quantise};
use crate::model::{CacheType, MAX_KEY_SIZE};

pub(super) const PAGE: usize = crate::plan::PAGE_TOKENS;
/// Query heads that share one pass over the cache.
pub(super) const MAX_HEADS: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct PageLayout {
    pub cache_type: CacheType,
    pub head_size: usize,
    /// Whether there are values apart from the keys. Otherwise a page holds only its keys, laid out as values are.
    pub has_values: bool,
}

impl PageLayout {
    /// The head size, padded with zeros to whole groups.
    pub(super) fn pitch(self) -> usize {
        self.head_size.next_multiple_of(GROUP)
    }

    /// Where the values start in a page.
    pub(super) fn key_bytes(self) -> usize {
        if !self.has_values {
            return 0;
        }
        PAGE * self.cache_type.head_bytes(if self.cache_type == CacheType::F16 { self.head_size } else { self.pitch() })
    }

    pub(super) fn page_bytes(self) -> usize {
        self.key_bytes() + PAGE * self.cache_type.head_bytes(self.pitch())
    }

    /// Where a page lies among one head's bytes.
    pub(super) fn page_range(self, page: u32) -> Range<usize> {
        page as usize * self.page_bytes()..(page as usize + 1) * self.page_bytes()
    }

    /// Writes a key, and its value if the page has those, to the page's position `slot`.
    pub(super) fn store(self, page: &mut [u8], slot: usize, key: &[f32], value: Option<&[f32]>) {
        let (keys, values) = page.split_at_mut(self.key_bytes());
        match self.cache_type {
            CacheType::F16 => {
                let [keys, values] = [keys, values].map(bytemuck::cast_slice_mut::<u8, f16>);
                values[slot * self.pitch()..][..key.len()].convert_from_f32_slice(value.unwrap_or(key));
                if self.has_values {
                    let halves = &mut [f16::ZERO; MAX_KEY_SIZE][..key.len()];
                    halves.convert_from_f32_slice(key);
                    for (dimension, half) in keys.as_chunks_mut::<PAGE>().0.iter_mut().zip(halves) {
                        dimension[slot] = *half;
                    }
                }
            }
            CacheType::Q8_0 => {
                self.store_quantised(values, slot, value.unwrap_or(key));
                if self.has_values {
                    self.store_quantised(keys, slot, key);
                }
            }
        }
    }

    /// Calls `copy` with each run of a page's bytes that belongs to the position `from`, and with where that run starts for the
    /// position `to`.
    pub(super) fn for_position_parts(self, from: usize, to: usize, mut copy: impl FnMut(Range<usize>, usize)) {
        let (from, to, pitch, values) = (from % PAGE, to % PAGE, self.pitch(), self.key_bytes());
        let mut in_plane = |start: usize, bytes: usize| {
            copy(start + from * bytes..start + (from + 1) * bytes, start + to * bytes);
        };
        match self.cache_type {
            CacheType::F16 => {
                for dimension in 0..values / (2 * PAGE) {
                    in_plane(2 * PAGE * dimension, 2);
                }
                in_plane(values, 2 * pitch);
            }
            CacheType::Q8_0 => {
                for start in [values].into_iter().chain(self.has_values.then_some(0)) {
                    in_plane(start, pitch);
                    in_plane(start + PAGE * pitch, 2 * pitch / GROUP);
                }
            }
        }
    }

    fn store_quantised(self, packed: &mut [u8], slot: usize, head: &[f32]) {
        let (quants, scales) = packed.split_at_mut(PAGE * self.pitch());
        for (group, values) in (slot * self.pitch() / GROUP..).zip(head.chunks(GROUP)) {
            let (mut padded, mut block) = ([0.0; GROUP], [0; 2 + GROUP]);
            padded[..values.len()].copy_from_slice(values);
            quantise(Format::Q8_0, &padded, &mut block);
            scales[2 * group..][..2].copy_from_slice(&block[..2]);
            quants[GROUP * group..][..GROUP].copy_from_slice(&block[2..]);
        }
    }
}

/// The floats from one padded query to the next.
const QUERY_PITCH: usize = MAX_KEY_SIZE.next_multiple_of(QUAD);

/// Scratch for reading keys that lie in rows.
struct Scratch {
    /// `[head][QUERY_PITCH]`, padded with zeros.
    queries: Aligned<f32>,
    /// `[position][pitch]` of a Q8_0 page.
    widened: Aligned<f32>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::new(Scratch {
        queries: Aligned::new(MAX_HEADS * QUERY_PITCH),
        widened: Aligned::new(PAGE * MAX_KEY_SIZE),
    });
}

/// Multiplies pages for the queries of up to [`MAX_HEADS`] heads.
pub(super) struct Reader<'a> {
    layout: PageLayout,
    queries: &'a [f32],
    /// `None` for f16 keys that lie by dimension.
    scratch: Option<&'a mut Scratch>,
}

impl Reader<'_> {
    /// Lends a reader, because its scratch is the thread's.
    pub(super) fn with(layout: PageLayout, queries: &[f32], job: impl FnOnce(&mut Reader<'_>)) {
        if layout.cache_type == CacheType::F16 && layout.has_values {
            return job(&mut Reader { layout, queries, scratch: None });
        }
        SCRATCH.with_borrow_mut(|scratch| {
            for (padded, query) in scratch.queries.chunks_mut(QUERY_PITCH).zip(queries.chunks(layout.head_size)) {
                padded[..query.len()].copy_from_slice(query);
                padded[query.len()..].fill(0.0);
            }
            job(&mut Reader { layout, queries, scratch: Some(scratch) });
        });
    }

    /// Writes each query's product with at least the first `used` keys, as `[head][PAGE]`.
    pub(super) fn scores(&mut self, page: &[u8], used: usize, out: &mut Tile<'_>, upcoming: &mut Upcoming) {
        let (kernels, head_size, pitch) = (Kernels::best(), self.layout.head_size, self.layout.pitch());
        let Some(Scratch { queries, widened }) = self.scratch else {
            let keys = rows(page, Format::F16, head_size, PAGE);
            let queries = Factors { values: self.queries, pitch: head_size };
            return (kernels.sums)(keys.all(), 0, queries, out, Write::Store, upcoming);
        };
        let keys = match self.layout.cache_type {
            CacheType::F16 => rows(page, Format::F16, used, pitch),
            CacheType::Q8_0 => widen(page, used, pitch, widened, upcoming),
        };
        let queries =
            ActivationsView { floats: queries, quads: &[], count: out.lines(), columns: pitch, pitch: QUERY_PITCH };
        (kernels.dots)(keys.all(), queries, out, Write::Store, upcoming);
    }

    /// Adds the first `used` values, times their `weights`, to `sums`, which is `[head][pitch]`.
    pub(super) fn add_values(
        &mut self,
        page: &[u8],
        used: usize,
        weights: &[f32],
        sums: &mut Tile<'_>,
        upcoming: &mut Upcoming,
    ) {
        let (values, pitch) = (&page[self.layout.key_bytes()..], self.layout.pitch());
        let values = match (&mut self.scratch, self.layout.cache_type) {
            (Some(scratch), CacheType::Q8_0) => widen(values, used, pitch, &mut scratch.widened, upcoming),
            _ => rows(values, Format::F16, used, pitch),
        };
        (Kernels::best().sums)(values.all(), 0, Factors { values: weights, pitch: PAGE }, sums, Write::Add, upcoming);
    }
}

fn rows(bytes: &[u8], format: Format, rows: usize, columns: usize) -> Rows<'_> {
    Rows { bytes, format, columns, rows, stride: format.packed_bytes(columns) }
}

/// The first `used` positions of Q8_0 keys or values.
fn widen<'a>(packed: &[u8], used: usize, pitch: usize, floats: &'a mut [f32], upcoming: &mut Upcoming) -> Rows<'a> {
    let (row, out) = (rows(packed, Format::Q8_0, 1, PAGE * pitch), &mut Tile::single(&mut floats[..used * pitch]));
    (Kernels::best().sums)(row.all(), 0, Factors::single(&[1.0]), out, Write::Store, upcoming);
    rows(bytemuck::cast_slice(floats), Format::F32, used, pitch)
}
