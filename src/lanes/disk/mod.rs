//! The disk tier. *Items*, which are experts or neurons, are read as they are selected, ahead of their use.

mod index;
mod readers;

use std::collections::HashMap;
use std::ops::{AddAssign, Range};
use std::sync::{Mutex, MutexGuard};

use bytemuck::cast_slice;

use self::index::Index;
use self::readers::{Job, Readers, Slot, Span, lock};
use super::store::rows;
use crate::format::prepared::CLUSTER_NEURONS;
use crate::plan::{Band, DiskCache, Layout, Place, RowLayout, Tier, Units};
use crate::{Result, cpu};

/// An expert is read in parts of this many bytes, by several threads.
const JOB_BYTES: usize = 512 << 10;
/// The bytes by which reading runs ahead of use.
const AHEAD_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Default)]
pub(crate) struct DiskCounts {
    /// The items that were asked for.
    pub wanted: u64,
    /// The wanted items that the cache already held.
    pub held: u64,
    pub reads: u64,
    pub bytes: u64,
}

impl AddAssign for DiskCounts {
    fn add_assign(&mut self, more: Self) {
        self.wanted += more.wanted;
        self.held += more.held;
        self.reads += more.reads;
        self.bytes += more.bytes;
    }
}

/// The items of one slab.
struct Series {
    first_item: usize,
    item_bytes: usize,
    first_band: usize,
    /// The byte offset of each band in the slab.
    offsets: Vec<usize>,
}

impl Series {
    /// The parts in which an item is read into a `slot`, each with the index of its band among all `bands`.
    fn spans(&self, bands: &[Band], item: usize, slot: usize) -> impl Iterator<Item = (usize, Span)> {
        let (start, mut offset) = ((item - self.first_item) * self.item_bytes, 0);
        std::iter::from_fn(move || {
            if offset == self.item_bytes {
                return None;
            }
            let own = self.offsets.partition_point(|&band_start| band_start <= start + offset) - 1;
            let (band, record) = (&bands[self.first_band + own], bands[self.first_band + own].record_bytes());
            let first = (start + offset - self.offsets[own]) / record;
            let records =
                (band.rows.len() - first).min((self.item_bytes - offset) / record).min(JOB_BYTES.div_ceil(record));
            let span = Span { first, records, slot, offset };
            offset += records * record;
            Some((self.first_band + own, span))
        })
    }
}

pub(crate) struct Disk {
    /// The items of each slab on disk, by the slab's index.
    series: HashMap<usize, Series>,
    readers: Readers,
    step: usize,
    /// The most items that are reserved at once.
    window: usize,
    state: Mutex<State>,
}

struct State {
    index: Index,
    counts: DiskCounts,
    /// The items that the current [`Reading`] wants, counted from the start of its place.
    items: Vec<u32>,
    gathered: Vec<u128>,
    biases: Vec<f32>,
    /// The numbers `0..step`, which list gathered rows in order.
    in_order: Vec<u32>,
}

impl Disk {
    pub(super) fn new(layout: &Layout, cache: DiskCache) -> Result<Self> {
        let neurons = layout.units().map(|units| (units.place, units.gate.stride));
        let experts = layout.moe_layers().flat_map(|it| it.host_copies().map(|host_copy| (host_copy, it.rows.bytes())));
        let (mut series, mut bands, mut items) = (HashMap::new(), Vec::new(), 0);
        for (place, item_bytes) in neurons.chain(experts).filter(|(place, _)| place.tier == Tier::Disk) {
            let (offsets, own): (_, Vec<_>) = layout.slabs[place.slab].bands.iter().cloned().unzip();
            series.insert(place.slab, Series { first_item: items, item_bytes, first_band: bands.len(), offsets });
            bands.extend(own);
            items += place.bytes / item_bytes;
        }
        let state = State {
            index: Index::new(items, cache.slots),
            counts: DiskCounts::default(),
            items: Vec::new(),
            gathered: vec![0; cache.gathered_bytes() / 16],
            biases: Vec::with_capacity(cache.step),
            in_order: (0..cache.step as u32).collect(),
        };
        let window = (cache.slots / 2).min(AHEAD_BYTES / cache.slot_bytes).max(2 * cache.step);
        Ok(Self { series, readers: Readers::new(bands, cache)?, step: cache.step, window, state: Mutex::new(state) })
    }

    pub(super) fn items_in(&self, place: Place) -> usize {
        place.bytes / self.series[&place.slab].item_bytes
    }

    /// Starts to read the `wanted` items of a place: each once, with how many tokens use it.
    pub(super) fn start(&self, place: Place, wanted: impl Iterator<Item = (u32, u32)>) -> Reading<'_> {
        let (series, mut state) = (&self.series[&place.slab], lock(&self.state));
        let first = place.offset / series.item_bytes;
        state.items.clear();
        for (item, uses) in wanted {
            state.index.count(series.first_item + first + item as usize, uses);
            state.items.push(item);
        }
        let mut reading = Reading { disk: self, series, first, state, in_hand: None, used: 0..0, requested: 0 };
        reading.request();
        reading
    }

    /// Fetches those `guessed` items of a place that the cache lacks, but only into the system's page cache. So a wrong guess
    /// evicts nothing, and a right one leaves only a copy to be made.
    pub(super) fn read_ahead(&self, place: Place, guessed: impl Iterator<Item = usize>) {
        let (series, state) = (&self.series[&place.slab], lock(&self.state));
        for item in guessed.map(|item| series.first_item + place.offset / series.item_bytes + item) {
            if !state.index.holds(item) {
                for (band, span) in series.spans(self.readers.bands(), item, 0) {
                    self.readers.post_guess(Job::new(band, span));
                }
            }
        }
    }

    /// Drops the guessed reads that have not begun.
    pub(super) fn drop_guesses(&self) {
        self.readers.drop_guesses();
    }

    /// Ends a batch of so many tokens, and returns what it read.
    pub(crate) fn end_pass(&self, tokens: usize) -> DiskCounts {
        let (mut state, (reads, bytes)) = (lock(&self.state), self.readers.take_counts());
        state.index.advance(tokens);
        DiskCounts { reads, bytes, ..std::mem::take(&mut state.counts) }
    }
}

/// Items on their way from the disk. There is one at a time.
pub(crate) struct Reading<'a> {
    disk: &'a Disk,
    series: &'a Series,
    /// The index of the place's first item within the series.
    first: usize,
    state: MutexGuard<'a, State>,
    in_hand: Option<MutexGuard<'a, Slot>>,
    /// The positions in `state.items` of the step that was last handed out.
    used: Range<usize>,
    /// The position in `state.items` up to which slots have been reserved.
    requested: usize,
}

/// Neurons that were read from disk, with their rows side by side.
pub(crate) struct Gathered<'a> {
    pub rows: cpu::Units<'a>,
    /// The index of each neuron among its units.
    pub neurons: &'a [u32],
    /// The index of each neuron among the `rows`: 0, 1, 2 and so on.
    pub in_order: &'a [u32],
}

impl Reading<'_> {
    fn item(&self, position: usize) -> usize {
        self.series.first_item + self.first + self.state.items[position] as usize
    }

    fn request(&mut self) {
        let (series, readers) = (self.series, &self.disk.readers);
        let (end, mut open) = (self.state.items.len().min(self.used.end + self.disk.window), None::<Job>);
        for position in std::mem::replace(&mut self.requested, end)..end {
            let item = self.item(position);
            let is_held = self.state.index.reserve(item);
            self.state.counts.wanted += 1;
            self.state.counts.held += u64::from(is_held);
            if is_held {
                continue;
            }
            for (index, span) in series.spans(readers.bands(), item, self.state.index.slot(item)) {
                let band = &readers.bands()[index];
                let cluster = |span: &Span| band.source_row(span.first) / CLUSTER_NEURONS;
                let is_neuron = band.record_bytes() == series.item_bytes;
                match &mut open {
                    Some(job) if is_neuron && cluster(&job.spans()[0]) == cluster(&span) => job.push(span),
                    _ => {
                        if let Some(job) = open.replace(Job::new(index, span)) {
                            readers.post(job);
                        }
                    }
                }
            }
        }
        if let Some(job) = open {
            readers.post(job);
        }
    }

    /// Brings in the next step, and says whether there was one.
    fn advance(&mut self) -> Result<bool> {
        self.in_hand = None;
        for position in self.used.clone() {
            let item = self.item(position);
            self.state.index.release(item);
        }
        self.used.start = self.used.end;
        self.request();
        self.used.end = self.state.items.len().min(self.used.end + self.disk.step);
        let chunks = self.series.item_bytes / 16;
        for (index, position) in self.used.clone().enumerate() {
            let slot = self.disk.readers.wait_for(self.state.index.slot(self.item(position)))?;
            match self.state.gathered.get_mut(index * chunks..(index + 1) * chunks) {
                Some(out) => out.copy_from_slice(&slot[..chunks]),
                None => self.in_hand = Some(slot),
            }
        }
        Ok(!self.used.is_empty())
    }

    /// The next few items, and their bytes side by side.
    pub(crate) fn next_items(&mut self) -> Result<Option<(&[u32], &[u8])>> {
        if !self.advance()? {
            return Ok(None);
        }
        let chunks = self.in_hand.as_deref().map_or(&self.state.gathered[..], |slot| slot);
        Ok(Some((
            &self.state.items[self.used.clone()],
            &cast_slice(chunks)[..self.used.len() * self.series.item_bytes],
        )))
    }

    /// The next few neurons of `units`, with their rows side by side.
    pub(crate) fn next_neurons(&mut self, units: &Units) -> Result<Option<Gathered<'_>>> {
        if !self.advance()? {
            return Ok(None);
        }
        let State { items, gathered, biases, in_order, .. } = &mut *self.state;
        let neurons = &items[self.used.clone()];
        let gate_bias = units.gate_bias.as_ref().map(|bias| {
            biases.clear();
            biases.extend(neurons.iter().map(|&neuron| bias.values[units.first_neuron + neuron as usize]));
            &biases[..]
        });
        let own = |layout| rows(cast_slice(gathered), RowLayout { rows: neurons.len(), ..layout });
        let rows = cpu::Units {
            gate: own(units.gate),
            gate_bias,
            up: units.up.map(own),
            down: own(units.down),
            up_bias: None,
            down_bias: None,
            activation: units.activation,
        };
        Ok(Some(Gathered { rows, neurons, in_order: &in_order[..neurons.len()] }))
    }
}

impl Drop for Reading<'_> {
    /// If a reading ends early, what was still on its way cannot be trusted.
    fn drop(&mut self) {
        self.in_hand = None;
        if self.used.start < self.requested {
            self.disk.readers.reset();
        }
        for position in self.used.start..self.requested {
            let item = self.item(position);
            self.state.index.forget(item);
        }
    }
}
