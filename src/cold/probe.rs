//! Measures the lanes with the real kernels on a made-up layer, once for each machine.

use std::time::{Duration, Instant};

use rand::{Rng, RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::staging::{share_out, stage};
use super::store::rows;
use crate::Result;
use crate::cpu::{self, Activations, FeedForward, HostMemory, Pool};
use crate::format::block::Format;
use crate::gpu::kernels::{Finish, GpuRows, Input, Kernels, List, NeuronWork, Source, Tokens, Transform};
use crate::gpu::{Allocation, Binding, CacheFile, Command, Gpu, Mailbox, Pinned, Script};
use crate::model::{Activation, Description};
use crate::plan::{DirectRates, MAX_SLICES, Machine, Parts, Rates, RowLayout, STAGING_RING};

const WIDTH: usize = 8192;
const ROW: usize = Format::Q4_0.packed_bytes(WIDTH);
const NEURON: usize = 3 * ROW;
/// Each list picks one neuron in this many. The GPU reads the first half of the lists, and the CPU the rest.
const LISTS: usize = 32;
/// More than any cache holds.
const HOST_BYTES: usize = 1 << 30;
const VRAM_BYTES: usize = 512 << 20;
/// For a software adapter, and for VRAM when the budget has no room.
const SMALL_BYTES: usize = 4 << 20;
const STAGED_BYTES: usize = 8 << 20;
/// The best of a few trials is kept, since other programs only ever slow one down.
const TRIALS: usize = 3;
const TRIAL_TIME: Duration = Duration::from_millis(30);

/// The remembered rates, or new ones. Remembering them keeps the plan, and so the output, the same from run to run.
/// `vram_room` is what the probe may take of VRAM beside the driver's reserve.
pub(crate) fn rates(machine: &Machine, gpu: Option<&Gpu>, pool: &Pool, vram_room: usize) -> Result<Rates> {
    let software = gpu.is_some_and(Gpu::is_software);
    let roomy = vram_room >= VRAM_BYTES && !software;
    let driver = gpu.map(|gpu| format!("{}-{}-{}", gpu.info.backend, gpu.info.driver_info, u8::from(roomy)));
    let (version, driver) = (env!("CARGO_PKG_VERSION"), driver.unwrap_or_default());
    let file = CacheFile::new(&format!("lanes-{version}-{}-{driver}-{}.json", machine.name, pool.threads()));
    let remembered = file.read().and_then(|json| serde_json::from_slice::<Rates>(&json).ok());
    if let Some(rates) = remembered.filter(Rates::is_plausible) {
        return Ok(rates);
    }

    let limit = gpu.map_or(usize::MAX, |gpu| gpu.memory.binding_limit.min(gpu.memory.buffer_limit));
    let host_bytes = if software { SMALL_BYTES } else { HOST_BYTES.min(machine.available_ram as usize / 4) };
    let layer = Layer::new((host_bytes.min(limit - Pinned::STEP) / NEURON / LISTS).max(1));
    let vram_bytes = if roomy { VRAM_BYTES.min(limit) } else { SMALL_BYTES };
    let rates = layer.measure(gpu, pool, vram_bytes)?;
    file.write(&serde_json::to_vec(&rates).unwrap_or_default());
    Ok(rates)
}

/// Neurons of Q4_0 with a ReLU, of which half fire.
struct Layer {
    neurons: usize,
    lists: Vec<Vec<u32>>,
    input: Vec<f32>,
}

fn bytes_read(picked: usize, fired: usize) -> usize {
    (picked + 2 * fired) * ROW
}

/// Bytes a second, from a `step` that returns the bytes that it moved.
fn best_rate(mut step: impl FnMut() -> Result<usize>) -> Result<f64> {
    let mut best = 0.0;
    for _ in 0..TRIALS {
        let (start, mut bytes) = (Instant::now(), 0);
        while start.elapsed() < TRIAL_TIME || bytes == 0 {
            bytes += step()?;
        }
        best = f64::max(best, bytes as f64 / start.elapsed().as_secs_f64());
    }
    Ok(best)
}

impl Layer {
    fn new(list_length: usize) -> Self {
        let mut rng = Pcg64Mcg::seed_from_u64(0);
        let turns: Vec<usize> = (0..list_length).map(|_| rng.random_range(0..LISTS)).collect();
        let entry = |list: usize, (index, turn): (usize, &usize)| (index * LISTS + (list + turn) % LISTS) as u32;
        let lists = (0..LISTS).map(|list| turns.iter().enumerate().map(|it| entry(list, it)).collect()).collect();
        // In opposite pairs, so that the mean of the weights does not decide which neurons fire.
        let input = (0..WIDTH / 2).map(|_| rng.random_range(0.0..1.0)).flat_map(|it: f32| [it, -it]).collect();
        Self { neurons: list_length * LISTS, lists, input }
    }

    /// Of the gate, up and down rows.
    fn layouts(&self) -> [RowLayout; 3] {
        let gate = RowLayout { format: Format::Q4_0, rows: self.neurons, columns: WIDTH, start: 0, stride: NEURON };
        [0, 1, 2].map(|index| RowLayout { start: index * ROW, ..gate })
    }

    fn weights(&self, pool: &Pool) -> Result<HostMemory> {
        let mut memory = HostMemory::new((self.neurons * NEURON).next_multiple_of(Pinned::STEP))?;
        let fill = |(seed, rows): (usize, &mut [u8])| {
            let mut rng = Pcg64Mcg::seed_from_u64(seed as u64);
            for row in rows.chunks_exact_mut(ROW) {
                let (nibbles, scales) = row.split_at_mut(WIDTH / 2);
                rng.fill_bytes(nibbles);
                scales.as_chunks_mut().0.fill(half::f16::from_f32(0.01).to_le_bytes());
            }
        };
        share_out(pool, memory.chunks_mut(1024 * ROW).enumerate(), fill, &mut || ());
        Ok(memory)
    }

    fn measure(&self, gpu: Option<&Gpu>, pool: &Pool, vram_bytes: usize) -> Result<Rates> {
        let weights = self.weights(pool)?;
        let mut cpu_lane = CpuLane::new(self, pool);
        let cpu = best_rate(|| Ok(cpu_lane.run_next(&weights)))?;
        let Some(gpu) = gpu else { return Ok(Rates { vram: cpu, staged: cpu, cpu, round_trip: 0.0, direct: None }) };

        let staged = staged_rate(gpu, pool, &weights)?;
        let bench = Bench::new(gpu, self)?;
        let vram = bench.vram_rate(vram_bytes)?;
        let nothing = bench.link(Vec::new())?;
        let round_trip = best_rate(|| bench.run(&nothing, None).map(|_| 1))?.recip();
        let direct = match Pinned::new(gpu, weights) {
            Ok(pinned) => bench.direct_rates(&pinned, &mut cpu_lane)?,
            Err(_) => None,
        };
        drop(bench);
        gpu.finish()?;
        Ok(Rates { vram, staged, cpu, round_trip, direct })
    }
}

fn staged_rate(gpu: &Gpu, pool: &Pool, weights: &[u8]) -> Result<f64> {
    let bytes = STAGED_BYTES.min(weights.len());
    let slot = gpu.allocate(bytes)?;
    let ring = (0..STAGING_RING).map(|_| Mailbox::for_upload(gpu, bytes)).collect::<Result<Vec<_>>>()?;
    let mut slices = weights.chunks_exact(bytes).cycle().zip(ring.iter().cycle());
    let mut filled: Option<&Mailbox> = None;
    let rate = best_rate(|| {
        let (source, buffer) = slices.next().expect("a cycle has no end");
        let mut submitted = Ok(());
        let mut submit = || {
            if let Some(buffer) = filled {
                let copy = gpu.encode_copy(&buffer.binding(), &slot.binding(), bytes);
                submitted = gpu.submit([copy]).map(|submission| buffer.claim(submission));
            }
        };
        buffer.write(gpu, |out| stage(pool, out, source, &mut submit))?;
        filled = Some(buffer);
        submitted.map(|()| bytes)
    })?;
    gpu.finish().map(|()| rate)
}

struct CpuLane<'a> {
    layer: &'a Layer,
    pool: &'a Pool,
    feed_forward: FeedForward,
    input: Activations,
    sum: Vec<f32>,
    turn: usize,
}

impl<'a> CpuLane<'a> {
    fn new(layer: &'a Layer, pool: &'a Pool) -> Self {
        let mut input = Activations::new(1, WIDTH);
        input.set(&layer.input, WIDTH, WIDTH);
        let feed_forward = FeedForward::new(&Description::of_width(WIDTH, layer.neurons), 1, pool.threads());
        Self { layer, pool, feed_forward, input, sum: vec![0.0; WIDTH], turn: 0 }
    }

    /// Adds a list's neurons to `sum`, and returns the bytes read.
    fn run(&mut self, weights: &[u8], list: usize) -> usize {
        let [gate, up, down] = self.layer.layouts().map(|layout| rows(weights, layout));
        let (units, picked) = (cpu::Units { gate, up, down }, &self.layer.lists[list]);
        let fired = self.feed_forward.neurons(self.pool, units, picked, &self.input, &mut self.sum, &mut || ());
        bytes_read(picked.len(), fired)
    }

    fn run_next(&mut self, weights: &[u8]) -> usize {
        self.turn += 1;
        self.run(weights, LISTS / 2 + self.turn % (LISTS / 2))
    }
}

/// The GPU's buffers for the made-up layer.
struct Bench<'a> {
    gpu: &'a Gpu,
    layer: &'a Layer,
    kernels: Kernels<'a>,
    input: Input,
    source: Source,
    hidden: Source,
    lists: Binding,
    partials: Binding,
    sum: Binding,
    tally: Binding,
    parameters: Binding,
    done: Mailbox,
    _allocations: Vec<Allocation>,
}

impl<'a> Bench<'a> {
    fn new(gpu: &'a Gpu, layer: &'a Layer) -> Result<Self> {
        let mut allocations = Vec::new();
        let mut buffer = |bytes| {
            allocations.push(gpu.allocate(bytes)?);
            Ok::<_, crate::Error>(allocations[allocations.len() - 1].binding())
        };
        let lists = layer.lists.iter().flat_map(|list| [list.len() as u32].into_iter().chain(list.iter().copied()));
        let lists: Vec<u32> = lists.collect();
        let outputs = layer.neurons.max(VRAM_BYTES / ROW).next_multiple_of(4);
        let bench = Self {
            gpu,
            layer,
            kernels: Kernels { tuning: &gpu.tuning, tokens: Tokens::One, batch: buffer(16)? },
            input: Input { values: buffer(4 * WIDTH)?, quants: buffer(WIDTH)?, scales: buffer(WIDTH / 4)? },
            source: Source { rows: buffer(4 * WIDTH)?, columns: WIDTH, pitch: WIDTH },
            hidden: Source { rows: buffer(4 * outputs)?, columns: outputs, pitch: outputs },
            lists: buffer(4 * lists.len())?,
            partials: buffer(4 * MAX_SLICES * WIDTH)?,
            sum: buffer(4 * WIDTH)?,
            tally: buffer(16)?,
            parameters: buffer(64 << 10)?,
            done: Mailbox::for_download(gpu, 16)?,
            _allocations: allocations,
        };
        gpu.write(&bench.source.rows, bytemuck::cast_slice(&layer.input))?;
        gpu.write(&bench.lists, bytemuck::cast_slice(&lists))?;
        Ok(bench)
    }

    fn link(&self, work: Vec<Command>) -> Result<Script> {
        let mut commands = vec![Command::Clear(self.tally.clone()), Command::Clear(self.sum.clone())];
        commands.push(self.kernels.prepare(&self.source, &Transform::None, &self.input).into());
        commands.extend(work);
        commands.push(Command::Copy { from: self.tally.clone(), to: self.done.binding(), per_token: None });
        Ok(self.gpu.link(vec![commands], &self.parameters)?.swap_remove(0))
    }

    /// Calls `meanwhile` until the script has run, and returns the bytes that its lists read.
    fn run(&self, script: &Script, mut meanwhile: Option<&mut dyn FnMut()>) -> Result<usize> {
        self.done.claim(self.gpu.submit([script.encode(self.gpu, 1, None)])?);
        while let Some(work) = &mut meanwhile {
            work();
            meanwhile.take_if(|_| self.done.is_ready(self.gpu).unwrap_or(true));
        }
        let [picked, fired] =
            self.done.read(self.gpu, |tally| bytemuck::pod_read_unaligned::<[u32; 2]>(&tally[..8]))?;
        Ok(bytes_read(picked as usize, fired as usize))
    }

    fn vram_rate(&self, bytes: usize) -> Result<f64> {
        let weights = self.gpu.allocate(bytes)?;
        let layout = RowLayout { rows: bytes / ROW, stride: ROW, ..self.layer.layouts()[0] };
        let rows = GpuRows { place: weights.binding(), layout };
        let repeats = if self.gpu.is_software() { 1 } else { 16 };
        let product = self.kernels.product(&rows, &self.input, Finish::Store(&self.hidden), 0);
        let script = self.link(vec![product.into(); repeats])?;
        best_rate(|| self.run(&script, None).map(|_| repeats * layout.bytes()))
    }

    /// `None` if the GPU's sum is not the CPU's.
    fn direct_rates(&self, pinned: &Pinned, cpu_lane: &mut CpuLane) -> Result<Option<DirectRates>> {
        let rows = self.layer.layouts().map(|layout| GpuRows { place: pinned.binding(), layout });
        let mut calls = Vec::new();
        cpu_lane.sum.fill(0.0);
        for index in 0..LISTS / 2 {
            let start = index * (1 + self.layer.lists[0].len());
            let list = List { lists: self.lists.clone(), start, parts: Parts::WHOLE, gathered: false };
            let (input, partials, tally) = (self.input.clone(), self.partials.clone(), Some((self.tally.clone(), 0)));
            let work = NeuronWork { list, input, activation: Activation::Relu, partials, tally };
            if self.kernels.takes_whole(self.layer.layouts()) {
                calls.push(self.kernels.whole_neurons(&rows[0], &work));
            } else {
                calls.extend(self.kernels.listed_neurons(&rows, &work, &self.hidden));
            }
            cpu_lane.run(pinned.bytes(), index);
        }
        calls.push(self.kernels.sum_lanes(&self.sum, WIDTH, std::slice::from_ref(&self.partials), None));
        let script = self.link(calls.into_iter().map(Command::from).collect())?;
        self.run(&script, None)?;

        let sum = self.gpu.read::<f32>(&self.sum)?;
        let error: f32 = sum.iter().zip(&cpu_lane.sum).map(|(gpu, cpu)| (gpu - cpu).powi(2)).sum();
        // The two may round activations differently, by about 1%.
        let agrees = error < 0.05f32.powi(2) * cpu_lane.sum.iter().map(|it| it * it).sum::<f32>();
        if !agrees {
            return Ok(None);
        }

        let alone = best_rate(|| self.run(&script, None))?;
        let (mut gpu_bytes, mut cpu_bytes) = (0, 0);
        let together = best_rate(|| {
            let before = gpu_bytes + cpu_bytes;
            gpu_bytes += self.run(&script, Some(&mut || cpu_bytes += cpu_lane.run_next(pinned.bytes())))?;
            Ok(gpu_bytes + cpu_bytes - before)
        })?;
        let beside_cpu = together * gpu_bytes as f64 / (gpu_bytes + cpu_bytes) as f64;
        Ok(Some(DirectRates { alone, beside_cpu, cpu_beside: together - beside_cpu }))
    }
}
