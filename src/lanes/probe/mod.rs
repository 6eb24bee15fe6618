//! Measures the lanes with the real kernels on a made-up layer, and remembers their rates.

mod formats;
mod on_cpu;
mod on_gpu;
mod recall;

use std::time::{Duration, Instant};

use rand::{Rng, RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use self::formats::{Blend, PLAIN, blend_of, suffix};
use self::on_cpu::CpuLane;
use self::on_gpu::Bench;
use self::recall::{Measured, recall_or_measure};
use super::staging::{share_out, stage};
use crate::Result;
use crate::cpu::{HostMemory, Pool};
use crate::format::block::Format;
use crate::gpu::{CacheFile, Gpu, MappedBuffer, Pinned};
use crate::model::Weights;
use crate::plan::{DirectRates, Machine, MultiplyAdds, Rates, RowLayout, STAGING_RING};

const WIDTH: usize = 8192;
const ROW: usize = Format::Q4_0.packed_bytes(WIDTH);
const NEURON: usize = 3 * ROW;
/// Each list picks one neuron in this many. The GPU reads the first half of the lists, and the CPU the rest.
const LISTS: usize = 64;
/// The layer is about as large as the model, within these bytes. The most is several times the largest caches.
const LEAST_HOST_BYTES: usize = 32 << 20;
const MOST_HOST_BYTES: usize = 2 << 30;
/// A layer of this many bytes outgrows a desktop's caches.
const UNCACHED_BYTES: usize = 256 << 20;
/// The tokens and the most rows of the GEMM that stands for a prompt.
const PROMPT_TOKENS: usize = 128;
const PROMPT_ROWS: usize = 2048;
const VRAM_BYTES: usize = 512 << 20;
/// The bytes of weights that are timed on a software adapter, and in VRAM when the budget has no room.
const SMALL_BYTES: usize = 4 << 20;
const STAGED_BYTES: usize = 8 << 20;
/// The timings of each rate. The median is kept: the lanes must finish together on a usual day, not on the best.
const TRIALS: usize = 5;
const TRIAL_TIME: Duration = Duration::from_millis(25);

/// What the rates depend on in a model.
#[derive(Clone, Copy)]
pub(crate) struct Workload {
    /// The bytes of the made-up layer.
    bytes: usize,
    /// Whether weights are read by neuron, which the CPU does more slowly than it reads whole matrices.
    by_neuron: bool,
    formats: Blend,
}

impl Workload {
    pub(crate) const LARGE_DENSE: Self = Self { bytes: MOST_HOST_BYTES, by_neuron: false, formats: PLAIN };

    pub(crate) fn of(weights: &Weights) -> Self {
        let bytes = weights.packed_bytes().clamp(LEAST_HOST_BYTES, MOST_HOST_BYTES).next_power_of_two();
        Self { bytes, by_neuron: weights.is_by_neuron(), formats: blend_of(weights) }
    }
}

/// The remembered rates, or new ones. `vram_room` is what the probe may take of VRAM beside the driver's reserve.
pub(crate) fn rates(
    machine: &Machine,
    gpu: Option<&Gpu>,
    pool: &Pool,
    vram_room: usize,
    workload: Workload,
) -> Result<Rates> {
    if gpu.is_none() || workload.formats == PLAIN {
        return remembered_rates(machine, gpu, pool, vram_room, workload);
    }
    // Only the CPU's rate depends on the formats, so the quants of a repository share one probe of the GPU.
    let plain = remembered_rates(machine, gpu, pool, vram_room, Workload { formats: PLAIN, ..workload })?;
    Ok(with_cpu_rate(plain, remembered_rates(machine, None, pool, 0, workload)?.cpu))
}

/// The same `rates` with another for the CPU alone. Sharing RAM with the direct lane costs the CPU the same seconds a byte as before.
fn with_cpu_rate(rates: Rates, cpu: f64) -> Rates {
    let direct = rates.direct.map(|direct| {
        let sharing_seconds = (direct.cpu_beside.recip() - rates.cpu.recip()).max(0.0);
        DirectRates { cpu_beside: (cpu.recip() + sharing_seconds).recip(), ..direct }
    });
    Rates { cpu, direct, ..rates }
}

fn remembered_rates(
    machine: &Machine,
    gpu: Option<&Gpu>,
    pool: &Pool,
    vram_room: usize,
    workload: Workload,
) -> Result<Rates> {
    let software = gpu.is_some_and(Gpu::is_software);
    let roomy = vram_room >= VRAM_BYTES && !software;
    let wanted_bytes = if software { SMALL_BYTES } else { workload.bytes };
    let driver = gpu.map(|gpu| {
        let setting = u8::from(roomy) + 2 * u8::from(gpu.is_borrowed) + 4 * u8::from(gpu.fallback.is_some());
        format!("{}-{}-{setting}", gpu.info.backend, gpu.info.driver_info)
    });
    let (version, driver) = (env!("CARGO_PKG_VERSION"), driver.unwrap_or_default());
    let units = if workload.by_neuron { "neurons" } else { "matrices" };
    let reading = format!("{units}-{}{}", wanted_bytes >> 20, suffix(workload.formats));
    let file = CacheFile::new(&format!("lanes-{version}-{reading}-{}-{driver}-{}.json", machine.name, pool.threads()));

    recall_or_measure(&file, gpu.is_some_and(Gpu::can_pin), || {
        let limit = gpu.map_or(usize::MAX, |gpu| gpu.memory.binding_limit.min(gpu.memory.buffer_limit));
        // Pinning may copy the layer, so it is held twice for a moment.
        let room = (machine.available_ram / 4).min(gpu.map_or(u64::MAX, |gpu| gpu.memory.pinnable()));
        let host_bytes = wanted_bytes.min(usize::try_from(room).unwrap_or(usize::MAX));
        let layer = Layer::new((host_bytes.min(limit - Pinned::STEP) / NEURON / LISTS).max(1), workload);
        let rates = layer.measure(gpu, pool, if roomy { VRAM_BYTES.min(limit) } else { SMALL_BYTES })?;
        Ok(Measured { rates, is_typical: host_bytes >= wanted_bytes.min(UNCACHED_BYTES) })
    })
}

/// The made-up layer: neurons of Q4_0 with a ReLU, of which half fire.
struct Layer {
    neurons: usize,
    workload: Workload,
    lists: Vec<Vec<u32>>,
    input: Vec<f32>,
}

fn bytes_read(picked: usize, fired: usize) -> usize {
    (picked + 2 * fired) * ROW
}

/// Bytes a second, from a `step` that returns the bytes that it moved.
fn median_rate(mut step: impl FnMut() -> Result<usize>) -> Result<f64> {
    let mut rates = [0.0; TRIALS];
    for rate in &mut rates {
        let (start, mut bytes) = (Instant::now(), 0);
        while start.elapsed() < TRIAL_TIME || bytes == 0 {
            bytes += step()?;
        }
        *rate = bytes as f64 / start.elapsed().as_secs_f64();
    }
    rates.sort_by(f64::total_cmp);
    Ok(rates[TRIALS / 2])
}

impl Layer {
    fn new(list_length: usize, workload: Workload) -> Self {
        let mut rng = Pcg64Mcg::seed_from_u64(0);
        let turns: Vec<usize> = (0..list_length).map(|_| rng.random_range(0..LISTS)).collect();
        let entry = |list: usize, (index, turn): (usize, &usize)| (index * LISTS + (list + turn) % LISTS) as u32;
        let lists = (0..LISTS).map(|list| turns.iter().enumerate().map(|it| entry(list, it)).collect()).collect();
        // The inputs come in opposite pairs, so that the mean of the weights does not decide which neurons fire.
        let input = (0..WIDTH / 2).map(|_| rng.random_range(0.0..1.0)).flat_map(|it: f32| [it, -it]).collect();
        Self { neurons: list_length * LISTS, workload, lists, input }
    }

    /// The layouts of the gate, up and down rows.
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
        let cpu = median_rate(|| Ok(cpu_lane.run_next(&weights)))?;
        let Some(gpu) = gpu else {
            return Ok(Rates { vram: cpu, staged: cpu, cpu, round_trip: 0.0, direct: None, multiply_adds: None });
        };

        let staged = staged_rate(gpu, pool, &weights)?;
        let bench = Bench::new(gpu, self)?;
        let vram = bench.vram_rate(vram_bytes)?;
        let multiply_adds = if gpu.is_software() {
            None
        } else {
            Some(MultiplyAdds { gpu: bench.prompt_rate(vram_bytes)?, cpu: cpu_lane.prompt_rate(&weights)? })
        };
        // Pinned memory can slow every submission, so the round trip is timed while there is some.
        let pinned = Pinned::new(gpu, weights).ok();
        let nothing = bench.link(Vec::new())?;
        let round_trip = median_rate(|| bench.run(&nothing, None).map(|_| 1))?.recip();
        let direct = match &pinned {
            Some(pinned) => bench.direct_rates(pinned, &mut cpu_lane)?,
            None => None,
        };
        drop((pinned, bench));
        gpu.finish()?;
        Ok(Rates { vram, staged, cpu, round_trip, direct, multiply_adds })
    }
}

fn staged_rate(gpu: &Gpu, pool: &Pool, weights: &[u8]) -> Result<f64> {
    let bytes = STAGED_BYTES.min(weights.len());
    let slot = gpu.allocate(bytes)?;
    let ring = (0..STAGING_RING).map(|_| MappedBuffer::for_upload(gpu, bytes)).collect::<Result<Vec<_>>>()?;
    let mut slices = weights.chunks_exact(bytes).cycle().zip(ring.iter().cycle());
    let mut filled: Option<&MappedBuffer> = None;
    let rate = median_rate(|| {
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
        submitted?;
        Ok(bytes)
    })?;
    gpu.finish()?;
    Ok(rate)
}

#[test]
fn a_slower_format_loses_a_smaller_share_of_its_rate_beside_the_direct_lane() {
    let direct = DirectRates { alone: 3.0, beside_cpu: 2.0, cpu_beside: 2.0, posts_early: true, cpu_delay: None };
    let plain = Rates { vram: 99.0, staged: 1.0, cpu: 4.0, round_trip: 0.1, direct: Some(direct), multiply_adds: None };
    assert_eq!(with_cpu_rate(plain, 4.0), plain);
    let expected = Rates { cpu: 1.0, direct: Some(DirectRates { cpu_beside: 0.8, ..direct }), ..plain };
    assert_eq!(with_cpu_rate(plain, 1.0), expected);
}

#[test]
fn a_prompts_products_are_timed_on_both_processors() {
    let Some(adapter) = crate::gpu::testing::adapter() else { return };
    let (gpu, pool, layer) =
        (Gpu::open(&adapter).unwrap(), Pool::new(2).unwrap(), Layer::new(1, Workload::LARGE_DENSE));
    let on_gpu = Bench::new(&gpu, &layer).unwrap().prompt_rate(2 * ROW).unwrap();
    let on_cpu = CpuLane::new(&layer, &pool).prompt_rate(&layer.weights(&pool).unwrap()).unwrap();
    gpu.finish().unwrap();
    assert!([on_gpu, on_cpu].iter().all(|rate| rate.is_normal()), "{on_gpu} and {on_cpu}");
}
