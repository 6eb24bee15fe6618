//! Measures the lanes with the real kernels on a made-up layer, once for each machine.

mod on_cpu;
mod on_gpu;

use std::time::{Duration, Instant};

use rand::{Rng, RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use self::on_cpu::CpuLane;
use self::on_gpu::Bench;
use super::staging::{share_out, stage};
use crate::Result;
use crate::cpu::{HostMemory, Pool};
use crate::format::block::Format;
use crate::gpu::{CacheFile, Gpu, Mailbox, Pinned};
use crate::plan::{Machine, Rates, RowLayout, STAGING_RING};

const WIDTH: usize = 8192;
const ROW: usize = Format::Q4_0.packed_bytes(WIDTH);
const NEURON: usize = 3 * ROW;
/// Each list picks one neuron in this many. The GPU reads the first half of the lists, and the CPU the rest.
const LISTS: usize = 64;
/// Several times the largest caches.
const HOST_BYTES: usize = 2 << 30;
const VRAM_BYTES: usize = 512 << 20;
/// For a software adapter, and for VRAM when the budget has no room.
const SMALL_BYTES: usize = 4 << 20;
const STAGED_BYTES: usize = 8 << 20;
/// The middle one is kept: the lanes must finish together on a usual day, not on the best.
const TRIALS: usize = 5;
const TRIAL_TIME: Duration = Duration::from_millis(25);

/// The remembered rates, or new ones. Remembering them keeps the plan, and so the output, the same from run to run.
/// `vram_room` is what the probe may take of VRAM beside the driver's reserve. The CPU reads scattered neurons, for a
/// model that is `by_neuron`, more slowly than whole matrices.
pub(crate) fn rates(
    machine: &Machine,
    gpu: Option<&Gpu>,
    pool: &Pool,
    vram_room: usize,
    by_neuron: bool,
) -> Result<Rates> {
    let software = gpu.is_some_and(Gpu::is_software);
    let roomy = vram_room >= VRAM_BYTES && !software;
    let setting = u8::from(roomy) + 2 * u8::from(gpu.is_some_and(|gpu| gpu.is_borrowed));
    let driver = gpu.map(|gpu| format!("{}-{}-{setting}", gpu.info.backend, gpu.info.driver_info));
    let (version, driver) = (env!("CARGO_PKG_VERSION"), driver.unwrap_or_default());
    let reading = if by_neuron { "neurons" } else { "matrices" };
    let file = CacheFile::new(&format!("lanes-{version}-{reading}-{}-{driver}-{}.json", machine.name, pool.threads()));
    let remembered = file.read().and_then(|json| serde_json::from_slice::<Rates>(&json).ok());
    if let Some(rates) = remembered.filter(Rates::is_plausible) {
        return Ok(rates);
    }

    let limit = gpu.map_or(usize::MAX, |gpu| gpu.memory.binding_limit.min(gpu.memory.buffer_limit));
    let host_bytes = if software { SMALL_BYTES } else { HOST_BYTES.min(machine.available_ram as usize / 4) };
    let layer = Layer::new((host_bytes.min(limit - Pinned::STEP) / NEURON / LISTS).max(1), by_neuron);
    let vram_bytes = if roomy { VRAM_BYTES.min(limit) } else { SMALL_BYTES };
    let rates = layer.measure(gpu, pool, vram_bytes)?;
    file.write(&serde_json::to_vec(&rates).unwrap_or_default());
    Ok(rates)
}

/// Neurons of Q4_0 with a ReLU, of which half fire.
struct Layer {
    neurons: usize,
    by_neuron: bool,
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
    fn new(list_length: usize, by_neuron: bool) -> Self {
        let mut rng = Pcg64Mcg::seed_from_u64(0);
        let turns: Vec<usize> = (0..list_length).map(|_| rng.random_range(0..LISTS)).collect();
        let entry = |list: usize, (index, turn): (usize, &usize)| (index * LISTS + (list + turn) % LISTS) as u32;
        let lists = (0..LISTS).map(|list| turns.iter().enumerate().map(|it| entry(list, it)).collect()).collect();
        // In opposite pairs, so that the mean of the weights does not decide which neurons fire.
        let input = (0..WIDTH / 2).map(|_| rng.random_range(0.0..1.0)).flat_map(|it: f32| [it, -it]).collect();
        Self { neurons: list_length * LISTS, by_neuron, lists, input }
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
        let cpu = median_rate(|| Ok(cpu_lane.run_next(&weights)))?;
        let Some(gpu) = gpu else { return Ok(Rates { vram: cpu, staged: cpu, cpu, round_trip: 0.0, direct: None }) };

        let staged = staged_rate(gpu, pool, &weights)?;
        let bench = Bench::new(gpu, self)?;
        let vram = bench.vram_rate(vram_bytes)?;
        let nothing = bench.link(Vec::new())?;
        let round_trip = median_rate(|| bench.run(&nothing, None).map(|_| 1))?.recip();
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
        submitted.map(|()| bytes)
    })?;
    gpu.finish().map(|()| rate)
}
