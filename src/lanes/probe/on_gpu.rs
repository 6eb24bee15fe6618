//! VRAM and the direct lane, on the made-up layer.

use std::time::Instant;

use super::on_cpu::CpuLane;
use super::{
    LISTS, Layer, PROMPT_ROWS, PROMPT_TOKENS, ROW, TRIAL_TIME, TRIALS, VRAM_BYTES, WIDTH, bytes_read, median_rate,
};
use crate::Result;
use crate::gpu::kernels::{
    BatchRecord, Bias, Epilogue, FloatRows, GpuRows, Input, Kernels, List, NeuronCounts, NeuronRows, NeuronWork,
    Tokens, Transform,
};
use crate::gpu::{
    Allocation, Amount, Binding, Command, CommandList, Exchange, Extent, Gpu, MappedBuffer, Parameters, Pinned,
};
use crate::model::Activation;
use crate::plan::{BATCH_BYTES, DirectRates, MAX_SLICES, RowLayout, SHORT_CHUNK};

/// The rows of a product that fills any GPU, and the longest that it may be expected to take.
const FILLING_ROWS: usize = 16384;
const LONGEST_PRODUCT_SECONDS: f64 = 0.05;
/// The most products in the submission that times VRAM.
const MOST_REPEATS: usize = 16;

/// The GPU's buffers for the made-up layer.
pub(super) struct Bench<'a> {
    gpu: &'a Gpu,
    layer: &'a Layer,
    kernels: Kernels<'a>,
    input: Input,
    source: FloatRows,
    hidden: FloatRows,
    lists: Binding,
    partials: Binding,
    sum: Binding,
    counters: Binding,
    parameters: Binding,
    done: MappedBuffer,
    _allocations: Vec<Allocation>,
}

impl<'a> Bench<'a> {
    pub(super) fn new(gpu: &'a Gpu, layer: &'a Layer) -> Result<Self> {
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
            kernels: Kernels { tuning: &gpu.tuning, tokens: Tokens::ONE, batch: buffer(BATCH_BYTES)? },
            input: Input {
                values: buffer(4 * WIDTH)?,
                planes: buffer(4 * WIDTH)?,
                quants: buffer(WIDTH)?,
                scales: buffer(WIDTH / 4)?,
            },
            source: FloatRows { rows: buffer(4 * WIDTH)?, columns: WIDTH, pitch: WIDTH },
            hidden: FloatRows { rows: buffer(4 * outputs)?, columns: outputs, pitch: outputs },
            lists: buffer(4 * lists.len())?,
            partials: buffer(4 * MAX_SLICES * WIDTH)?,
            sum: buffer(4 * WIDTH)?,
            counters: buffer(16)?,
            parameters: buffer(64 << 10)?,
            done: MappedBuffer::for_download(gpu, 16)?,
            _allocations: allocations,
        };
        gpu.write(&bench.source.rows, bytemuck::cast_slice(&layer.input))?;
        gpu.write(&bench.kernels.batch, bytemuck::bytes_of(&BatchRecord::new(0, 1)))?;
        gpu.write(&bench.lists, bytemuck::cast_slice(&lists))?;
        Ok(bench)
    }

    pub(super) fn link(&self, work: Vec<Command>) -> Result<CommandList> {
        let mut commands = vec![Command::Clear(self.counters.clone()), Command::Clear(self.sum.clone())];
        commands.push(self.kernels.make_input(&self.source, &Transform::None, &self.input).into());
        commands.extend(work);
        commands.push(Command::Copy { from: self.counters.clone(), to: self.done.binding(), amount: Amount::Whole });
        Ok(self.gpu.link(vec![commands], &mut Parameters::new(self.parameters.clone()))?.swap_remove(0))
    }

    /// Calls `meanwhile` until the script has run, and returns the bytes that its lists read.
    pub(super) fn run(&self, command_list: &CommandList, mut meanwhile: Option<&mut dyn FnMut()>) -> Result<usize> {
        self.done.claim(self.gpu.submit([command_list.encode(self.gpu, &Extent::of(1), None)])?);
        while let Some(work) = &mut meanwhile {
            work();
            meanwhile.take_if(|_| self.done.is_ready(self.gpu).unwrap_or(true));
        }
        let counts = self.done.read(self.gpu, |bytes| {
            bytemuck::pod_read_unaligned::<NeuronCounts>(&bytes[..size_of::<NeuronCounts>()])
        })?;
        Ok(bytes_read(counts.gates_read as usize, counts.rests_read as usize))
    }

    pub(super) fn vram_rate(&self, bytes: usize) -> Result<f64> {
        let weights = self.gpu.allocate(bytes)?;
        let layout = RowLayout { rows: bytes / ROW, stride: ROW, ..self.layer.layouts()[0] };
        let rows = GpuRows { place: weights.binding(), layout };
        let matmul = self.kernels.matmul(&rows, &self.input, Epilogue::Store(&self.hidden), 0);
        // Repeats hide the round trip of a quick GPU, but would trip the watchdog of a slow one.
        let once = self.link(vec![matmul.clone().into()])?;
        let products_a_second = median_rate(|| self.run(&once, None).map(|_| 1))?;
        let repeats = ((products_a_second * TRIAL_TIME.as_secs_f64()) as usize).clamp(1, MOST_REPEATS);
        let command_list = self.link(vec![matmul.into(); repeats])?;
        let start = Instant::now();
        while start.elapsed() < self.gpu.warm_up_time() {
            self.run(&command_list, None)?;
        }
        median_rate(|| self.run(&command_list, None).map(|_| repeats * layout.bytes()))
    }

    /// Multiply-adds a second for many tokens, over at most so many `bytes` of weights.
    pub(super) fn prompt_rate(&self, bytes: usize) -> Result<f64> {
        let rate = self.product_rate(PROMPT_TOKENS, PROMPT_ROWS.min(bytes / ROW))?;
        // That product has too few tiles to fill a large GPU, but one that does could trip the watchdog of a small one.
        let rows = FILLING_ROWS.min(bytes.saturating_sub(4 * SHORT_CHUNK * WIDTH) / (ROW + 4 * SHORT_CHUNK));
        let is_quick = ((SHORT_CHUNK * rows * WIDTH) as f64) < rate * LONGEST_PRODUCT_SECONDS;
        if rows > PROMPT_ROWS && is_quick { Ok(rate.max(self.product_rate(SHORT_CHUNK, rows)?)) } else { Ok(rate) }
    }

    fn product_rate(&self, tokens: usize, rows: usize) -> Result<f64> {
        let gpu = self.gpu;
        let layout = RowLayout { rows, stride: ROW, ..self.layer.layouts()[0] };
        let (weights, batch) = (gpu.allocate(layout.bytes())?, gpu.allocate(BatchRecord::bytes_for(SHORT_CHUNK))?);
        let pitch = rows.next_multiple_of(4);
        let (values, out) = (gpu.allocate(4 * tokens * WIDTH)?, gpu.allocate(4 * tokens * pitch)?);
        let record = BatchRecord::new(0, tokens);
        gpu.write(&batch.binding(), &bytemuck::bytes_of(&record)[..BatchRecord::bytes_for(tokens)])?;

        let kernels = Kernels { tuning: &gpu.tuning, tokens: Tokens::Many(SHORT_CHUNK), batch: batch.binding() };
        let scales = gpu.allocate(4 * tokens)?;
        let input = Input { values: values.binding(), scales: scales.binding(), ..self.input.clone() };
        let out = FloatRows { rows: out.binding(), columns: rows, pitch };
        let matmul = kernels.matmul(&GpuRows { place: weights.binding(), layout }, &input, Epilogue::Store(&out), 0);
        let command_list = self.link(vec![matmul.into()])?;
        median_rate(|| {
            self.done.claim(gpu.submit([command_list.encode(gpu, &Extent::of(tokens), None)])?);
            self.done.read(gpu, |_| tokens * rows * WIDTH)
        })
    }

    /// `None` if the GPU's sum is not the CPU's, or there is no memory for an exchange.
    pub(super) fn direct_rates(&self, pinned: &Pinned, cpu_lane: &mut CpuLane) -> Result<Option<DirectRates>> {
        let [gate, up, down] = self.layer.layouts();
        let rows = NeuronRows { place: pinned.binding(), gate, up: Some(up), down };
        let mut calls = Vec::new();
        cpu_lane.sum.fill(0.0);
        for index in 0..LISTS / 2 {
            let start = index * (1 + self.layer.lists[0].len());
            let list = List::whole(self.lists.clone(), start);
            let (input, partials, counters) =
                (self.input.clone(), self.partials.clone(), Some((self.counters.clone(), 0)));
            let work =
                NeuronWork { list, input, activation: Activation::Relu, bias: Bias::default(), partials, counters };
            if self.kernels.takes_whole(gate, rows.up, down) {
                calls.push(self.kernels.whole_neurons(&rows, &work));
            } else {
                calls.extend(self.kernels.listed_neurons(&rows, &work, &self.hidden).into_iter().flatten());
            }
            cpu_lane.run(pinned.bytes(), index);
        }
        calls.push(self.kernels.sum_lanes(&self.sum, WIDTH, std::slice::from_ref(&self.partials), None));
        let commands: Vec<_> = calls.into_iter().map(Command::from).collect();
        // Metal and Direct3D forbid the host to read what a submission writes until it ends.
        let mut early_exchange = None;
        if self.gpu.info.backend == wgpu::Backend::Vulkan {
            let Ok(exchange) = Exchange::new(self.gpu, 1, WIDTH, 0) else { return Ok(None) };
            early_exchange = self.posts_early(&exchange, commands.clone())?.then_some(exchange);
        }
        let command_list = self.link(commands)?;
        self.run(&command_list, None)?;

        let sum = self.gpu.read::<f32>(&self.sum)?;
        let error: f32 = sum.iter().zip(&cpu_lane.sum).map(|(gpu, cpu)| (gpu - cpu).powi(2)).sum();
        // The two may round activations differently, by about 1%.
        let agrees = error < 0.05f32.powi(2) * cpu_lane.sum.iter().map(|it| it * it).sum::<f32>();
        if !agrees {
            return Ok(None);
        }

        let alone = median_rate(|| self.run(&command_list, None))?;
        let (mut gpu_bytes, mut cpu_bytes) = (0, 0);
        let together = median_rate(|| {
            let before = gpu_bytes + cpu_bytes;
            gpu_bytes += self.run(&command_list, Some(&mut || cpu_bytes += cpu_lane.run_next(pinned.bytes())))?;
            Ok(gpu_bytes + cpu_bytes - before)
        })?;
        let beside_cpu = together * gpu_bytes as f64 / (gpu_bytes + cpu_bytes) as f64;
        let cpu_delay = match &early_exchange {
            Some(exchange) if self.layer.workload.by_neuron => Some(self.cpu_delay(exchange, pinned, cpu_lane)?),
            _ => None,
        };
        let (cpu_beside, posts_early) = (together - beside_cpu, early_exchange.is_some());
        Ok(Some(DirectRates { alone, beside_cpu, cpu_beside, posts_early, cpu_delay }))
    }

    /// The median seconds of a layer with next to no work: from its submission to the CPU lane's sum.
    fn cpu_delay(&self, exchange: &Exchange, pinned: &Pinned, cpu_lane: &mut CpuLane) -> Result<f64> {
        let post = vec![self.kernels.post_input(&self.input, exchange).into()];
        let command_list = self.gpu.link(vec![post], &mut Parameters::new(self.parameters.clone()))?.swap_remove(0);
        let (mut input, mut seconds) = (vec![0.0; WIDTH], [0.0; LISTS]);
        for (list, seconds) in seconds.iter_mut().enumerate() {
            // A model's commands are encoded ahead, too.
            let commands = command_list.encode(self.gpu, &Extent::of(1), None);
            let start = Instant::now();
            self.gpu.submit([commands])?;
            exchange.take_input(self.gpu, 0, &mut input)?;
            cpu_lane.run_briefly(pinned.bytes(), list);
            *seconds = start.elapsed().as_secs_f64();
        }
        self.gpu.finish()?;
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[LISTS / 2])
    }

    /// Whether the input, posted before some long `work`, reaches the host long before that ends.
    fn posts_early(&self, exchange: &Exchange, mut work: Vec<Command>) -> Result<bool> {
        work.insert(0, self.kernels.post_input(&self.input, exchange).into());
        let (command_list, mut input, mut early) = (self.link(work)?, vec![0.0; WIDTH], false);
        for _ in 0..TRIALS {
            self.gpu.submit([command_list.encode(self.gpu, &Extent::of(1), None)])?;
            let start = Instant::now();
            let taken = exchange.take_input(self.gpu, 0, &mut input);
            let arrival = start.elapsed();
            self.gpu.finish()?;
            if taken.is_err() || input != self.layer.input {
                return Ok(false);
            }
            early |= 2 * arrival < start.elapsed();
        }
        Ok(early)
    }
}

#[test]
fn the_cpu_lanes_delay_is_timed_through_an_exchange() {
    let Some(adapter) = crate::gpu::testing::adapter() else { return };
    let (gpu, pool) = (Gpu::open(&adapter).unwrap(), crate::cpu::Pool::new(2).unwrap());
    if gpu.info.backend != wgpu::Backend::Vulkan {
        return;
    }
    let layer = Layer::new(2, super::Workload { by_neuron: true, ..super::Workload::LARGE_DENSE });
    let (bench, mut cpu_lane) = (Bench::new(&gpu, &layer).unwrap(), CpuLane::new(&layer, &pool));
    let pinned = Pinned::new(&gpu, layer.weights(&pool).unwrap()).unwrap();
    let delay = bench.cpu_delay(&Exchange::new(&gpu, 1, WIDTH, 0).unwrap(), &pinned, &mut cpu_lane).unwrap();
    assert!(delay.is_normal(), "{delay}");
    assert!(cpu_lane.sum.iter().any(|&sum| sum != 0.0));
}
