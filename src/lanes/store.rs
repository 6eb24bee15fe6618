//! Allocates the slabs that the plan lists, and fills them from the model's files.

use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

use super::disk::{Disk, DiskCounts, Reading};
use crate::cpu::{self, HostMemory, Pool, Rows, copy_streaming};
use crate::format::file::Gatherer;
use crate::gpu::{Allocation, Binding, Gpu, MappedBuffer, Pinned};
use crate::model::MAX_EXPERTS;
use crate::plan::{Band, ExpertShard, MoeLayout, Place, Plan, RowLayout, Slab, Tier, Units};
use crate::{Error, Result};

/// What a thread packs before it asks for more. It stays in the thread's cache.
const JOB_BYTES: usize = 256 << 10;
/// For each thread. Enough that they seldom wait for the slowest.
const JOBS_PER_REPORT: usize = 16;

pub(crate) struct Store {
    slabs: Vec<Memory>,
    disk: Option<Disk>,
}

enum Memory {
    Vram(Allocation),
    Pinned(Pinned),
    Host(HostMemory),
    Disk,
}

/// Why a load failed. A smaller plan may get past a lack of VRAM, or of memory to pin.
pub(crate) struct Refusal {
    pub error: Error,
    /// If it was pinning that failed, the bytes pinned until then.
    pub pinned_bytes: Option<usize>,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, pinned_bytes: None }
    }
}

impl Store {
    /// `progress` gets the bytes done and their total, and its error ends the load.
    pub(crate) fn load(
        plan: &Plan,
        gpu: Option<&Gpu>,
        pool: &Pool,
        progress: &dyn Fn(u64, u64) -> Result<()>,
    ) -> Result<Self, Refusal> {
        let slabs = &plan.layout.slabs;
        let total = slabs.iter().map(|slab| slab.bytes).sum::<usize>() - plan.layout.bytes_in(Tier::Disk);
        let mut uploader = gpu.map(|gpu| Uploader::new(gpu, plan.upload_bytes)).transpose()?;
        let (mut memories, mut done, mut pinned) = (Vec::new(), 0, 0);
        let packers = &Packers::new(pool);
        progress(0, total as u64)?;
        for slab in slabs {
            if slab.tier == Tier::Disk {
                memories.push(Memory::Disk);
                continue;
            }
            let reached = &|offset: usize| progress((done + offset) as u64, total as u64);
            memories.push(match (slab.tier, &mut uploader) {
                (Tier::Vram, Some(uploader)) => Memory::Vram(uploader.upload(slab, packers, reached)?),
                (Tier::Pinned, Some(uploader)) => {
                    let memory = Pinned::new(
                        uploader.gpu,
                        fill(slab, slab.bytes.next_multiple_of(Pinned::STEP), packers, reached)?,
                    );
                    let memory = memory.map_err(|error| Refusal { error, pinned_bytes: Some(pinned) })?;
                    pinned += slab.bytes;
                    Memory::Pinned(memory)
                }
                _ => Memory::Host(fill(slab, slab.bytes, packers, reached)?),
            });
            done += slab.bytes;
            progress(done as u64, total as u64)?;
        }
        if let Some(gpu) = gpu {
            gpu.finish()?;
            drop(uploader);
            gpu.finish()?;
        }
        let disk = plan.layout.disk_cache.map(|cache| Disk::new(&plan.layout, cache)).transpose()?;
        Ok(Self { slabs: memories, disk })
    }

    /// `None` for a place that the GPU cannot read.
    pub(crate) fn binding(&self, place: Place) -> Option<Binding> {
        let slab = match &self.slabs[place.slab] {
            Memory::Vram(allocation) => allocation.binding(),
            Memory::Pinned(pinned) => pinned.binding(),
            Memory::Host(_) | Memory::Disk => return None,
        };
        Some(slab.slice(place.offset, place.bytes))
    }

    /// The slabs in RAM.
    pub(crate) fn host_slabs(&self) -> impl Iterator<Item = &[u8]> {
        self.slabs.iter().filter_map(Memory::bytes)
    }

    pub(crate) fn bytes(&self, place: Place) -> &[u8] {
        &self.slabs[place.slab].bytes().expect("the place is in RAM")[place.offset..][..place.bytes]
    }

    pub(crate) fn rows(&self, place: Place, layout: RowLayout) -> Rows<'_> {
        rows(self.bytes(place), layout)
    }

    pub(crate) fn units<'a>(&'a self, units: &'a Units) -> cpu::Units<'a> {
        let rows = |layout| self.rows(units.place, layout);
        let gate_bias = units.gate_bias.as_ref().map(|bias| &bias.values[units.first_neuron..][..units.neurons()]);
        cpu::Units {
            gate: rows(units.gate),
            gate_bias,
            up: units.up.map(rows),
            down: rows(units.down),
            up_bias: None,
            down_bias: None,
            activation: units.activation,
        }
    }

    /// Starts to read some neurons of a place on disk, while the caller does other work.
    pub(crate) fn read_neurons(&self, place: Place, neurons: impl Iterator<Item = u32>) -> Reading<'_> {
        self.disk().start(place, neurons.map(|neuron| (neuron, 1)))
    }

    /// As `read_neurons`, for all of them.
    pub(crate) fn read_all(&self, place: Place) -> Reading<'_> {
        self.read_neurons(place, 0..self.disk().items_in(place) as u32)
    }

    /// Gives `take` each of the `wanted` experts of a shard in turn, from its host copy. Each comes with its tokens' number.
    pub(crate) fn each_expert(
        &self,
        moe: &MoeLayout,
        shard: &ExpertShard,
        mut wanted: impl Iterator<Item = (u32, u32)>,
        mut take: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (Some(host_copy), first, bytes) = (shard.host_copy, shard.experts.start as u32, moe.rows.bytes()) else {
            return Ok(());
        };
        if host_copy.tier != Tier::Disk {
            return wanted
                .try_for_each(|(it, _)| take(it, &self.bytes(host_copy)[(it - first) as usize * bytes..][..bytes]));
        }
        let mut reading = self.disk().start(host_copy, wanted.map(|(expert, tokens)| (expert - first, tokens)));
        while let Some((experts, bytes)) = reading.next_items()? {
            take(first + experts[0], bytes)?;
        }
        Ok(())
    }

    /// Has the system fetch from disk those of a layer's `guessed` experts that RAM lacks, in place of any earlier guesses.
    pub(crate) fn read_ahead(&self, moe: &MoeLayout, guessed: impl Iterator<Item = u32>) {
        let Some(disk) = &self.disk else { return };
        // Several tokens may guess one expert.
        let mut is_guessed = [false; MAX_EXPERTS];
        for expert in guessed {
            is_guessed[expert as usize] = true;
        }
        disk.drop_guesses();
        for shard in &moe.shards {
            if let Some(host_copy) = shard.host_copy.filter(|place| place.tier == Tier::Disk) {
                let own = shard.experts.clone().filter(|&expert| is_guessed[expert]);
                disk.read_ahead(host_copy, own.map(|expert| expert - shard.experts.start));
            }
        }
    }

    /// Ends a pass of so many tokens, and returns what it read from disk.
    pub(crate) fn end_pass(&self, tokens: usize) -> DiskCounts {
        self.disk.as_ref().map_or_else(DiskCounts::default, |disk| disk.end_pass(tokens))
    }

    fn disk(&self) -> &Disk {
        self.disk.as_ref().expect("a plan with a place on disk has a cache for it")
    }
}

/// The expert at the start of `bytes`.
pub(super) fn expert_units<'a>(bytes: &'a [u8], moe: &'a MoeLayout, expert: u32) -> cpu::Units<'a> {
    let (layout, neurons) = (moe.rows, moe.rows.gate.rows);
    let biases = moe.vectors.expert_biases.as_ref().map(|all| &all.values[expert as usize * layout.bias_floats()..]);
    cpu::Units {
        gate: rows(bytes, layout.gate),
        gate_bias: biases,
        up: layout.up.map(|up| rows(bytes, up)),
        up_bias: biases.map(|biases| &biases[neurons..]),
        down: rows(bytes, layout.down),
        down_bias: biases.map(|biases| &biases[2 * neurons..]),
        activation: moe.spec.expert.activation,
    }
}

pub(super) fn rows(place: &[u8], layout: RowLayout) -> Rows<'_> {
    let RowLayout { format, rows, columns, start, stride } = layout;
    Rows { bytes: &place[start..], format, columns, rows, stride }
}

impl Memory {
    fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Vram(_) | Self::Disk => None,
            Self::Pinned(pinned) => Some(pinned.bytes()),
            Self::Host(memory) => Some(memory),
        }
    }
}

/// Some records of a band, and their bytes within the slab.
struct Job<'a> {
    band: &'a Band,
    first: usize,
    bytes: Range<usize>,
}

/// In rising order. None is larger than `limit`, unless one record is.
fn jobs(slab: &Slab, limit: usize) -> impl Iterator<Item = Job<'_>> + Send {
    slab.bands.iter().flat_map(move |(offset, band)| {
        let (record, count) = (band.record_bytes(), band.rows.len());
        let step = (limit / record).max(1);
        (0..count).step_by(step).map(move |first| {
            let bytes = offset + first * record..offset + count.min(first + step) * record;
            Job { band, first, bytes }
        })
    })
}

/// Gets the offset within a slab up to which it is loaded.
type Reached<'a> = &'a dyn Fn(usize) -> Result<()>;

fn fill(slab: &Slab, bytes: usize, packers: &Packers, reached: Reached) -> Result<HostMemory> {
    let mut memory = HostMemory::new(bytes)?;
    let (mut rest, mut end) = (&mut memory[..], 0);
    // Jobs of a huge page or more, so that threads do not queue for the same one to be cleared.
    let parts = jobs(slab, 4 << 20).map(|job| {
        let (taken, after) = std::mem::take(&mut rest).split_at_mut(job.bytes.end - end);
        let out = &mut taken[job.bytes.start - end..];
        (rest, end) = (after, job.bytes.end);
        (job, out)
    });
    let mut parts = parts.peekable();
    while let Some((next, _)) = parts.peek() {
        reached(next.bytes.start)?;
        let round = parts.by_ref().take(JOBS_PER_REPORT * packers.pool.threads());
        packers.run(round, |packer, (job, out)| job.band.write(job.first, out, &mut packer.gatherer))?;
    }
    Ok(memory)
}

/// Fills one upload buffer while the other is copied.
struct Uploader<'a> {
    gpu: &'a Gpu,
    buffers: [MappedBuffer; 2],
    bytes: usize,
}

impl<'a> Uploader<'a> {
    fn new(gpu: &'a Gpu, bytes: usize) -> Result<Self> {
        Ok(Self { gpu, buffers: [MappedBuffer::for_upload(gpu, bytes)?, MappedBuffer::for_upload(gpu, bytes)?], bytes })
    }

    fn upload(&mut self, slab: &Slab, packers: &Packers, reached: Reached) -> Result<Allocation> {
        let allocation = self.gpu.allocate(slab.bytes)?;
        let jobs: Vec<_> = jobs(slab, JOB_BYTES.min(self.bytes)).collect();
        let mut left = &jobs[..];
        while let Some(first) = left.first() {
            let start = first.bytes.start;
            reached(start)?;
            let (window, rest) = left.split_at(left.partition_point(|job| job.bytes.end - start <= self.bytes));
            let bytes = window[window.len() - 1].bytes.end - start;
            left = rest;

            self.buffers.swap(0, 1);
            let buffer = &self.buffers[0];
            buffer.write(self.gpu, |mut out| {
                let mut end = start;
                let parts = window.iter().map(|job| {
                    let taken = out.split_off(..job.bytes.end - end).expect("the window fits the buffer");
                    let part = taken.into_slice(job.bytes.start - end..);
                    end = job.bytes.end;
                    (job, part)
                });
                packers.run(parts, |packer, (job, out)| packer.pack_for_upload(job, out))
            })??;
            let copy = self.gpu.encode_copy(&buffer.binding(), &allocation.binding().slice(start, bytes), bytes);
            buffer.claim(self.gpu.submit([copy])?);
        }
        Ok(allocation)
    }
}

/// The pool's threads, each with what it keeps from job to job of a load.
struct Packers<'a> {
    pool: &'a Pool,
    each: Vec<Mutex<Packer>>,
}

#[derive(Default)]
struct Packer {
    gatherer: Gatherer,
    /// Upload buffers may not be read and are slow to write in bits, so rows are packed here first.
    packed: Vec<u8>,
}

impl<'a> Packers<'a> {
    fn new(pool: &'a Pool) -> Self {
        Self { pool, each: (0..pool.threads()).map(|_| Mutex::default()).collect() }
    }

    /// Each thread takes the next job, until none is left or one has failed.
    fn run<T>(
        &self,
        jobs: impl Iterator<Item = T> + Send,
        work: impl Fn(&mut Packer, T) -> Result<()> + Sync,
    ) -> Result<()> {
        let (jobs, failure) = (Mutex::new(jobs), OnceLock::new());
        self.pool.run(&|thread| {
            let mut packer = self.each[thread].lock().unwrap_or_else(PoisonError::into_inner);
            while failure.get().is_none() {
                let Some(job) = jobs.lock().unwrap_or_else(PoisonError::into_inner).next() else { break };
                if let Err(error) = work(&mut packer, job) {
                    failure.get_or_init(|| error);
                }
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl Packer {
    fn pack_for_upload(&mut self, job: &Job, out: wgpu::WriteOnly<[u8]>) -> Result<()> {
        self.packed.resize(job.bytes.len(), 0);
        job.band.write(job.first, &mut self.packed, &mut self.gatherer)?;
        copy_streaming(out, &self.packed);
        Ok(())
    }
}
