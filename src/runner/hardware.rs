//! Opens the chosen device, and describes it to the planner.

use std::sync::Arc;

use super::gpu::WORKSPACE_RULES;
use crate::Result;
use crate::cpu::{Pool, Ram, default_threads, simd_name};
use crate::gpu::check::KernelTest;
use crate::gpu::{BorrowedDevice, Gpu, find_adapter, why_no_gpu};
use crate::lanes::{self, Workload};
use crate::model::Weights;
use crate::plan::{DeviceChoice, Machine, Options, prefers_cpu};

/// Clones share the device and the threads.
#[derive(Clone)]
pub(crate) struct Hardware {
    pub machine: Machine,
    pub gpu: Option<Arc<Gpu>>,
    pub pool: Arc<Pool>,
    /// Tells a user who named no device why there is no GPU.
    why_cpu: Option<String>,
    /// The device, if it is the application's.
    borrowed: Option<BorrowedDevice>,
}

/// What a GPU must get right before it runs this model.
pub(crate) fn kernel_tests(weights: &Weights) -> Vec<KernelTest> {
    let (mut formats, mut by_neuron) = (vec![weights.output.format], Vec::new());
    for layer in &weights.layers {
        let matrices = layer.shared_matrices().chain(layer.expert_matrices());
        formats.extend(matrices.map(|matrix| matrix.format));
    }
    if weights.is_by_neuron() {
        by_neuron.extend(weights.dense_blocks().flat_map(|dense| dense.neuron_matrices()).map(|matrix| matrix.format));
    }
    let mut tests = KernelTest::for_formats(&formats, &by_neuron);
    for test in weights.config.layers.iter().filter_map(|layer| KernelTest::for_mixer(layer.mixer)) {
        if !tests.contains(&test) {
            tests.push(test);
        }
    }
    tests.extend(weights.config.streams.map(|_| KernelTest::Streams));
    tests.extend(weights.config.ngrams.map(|_| KernelTest::Ngrams));
    if weights.layers.iter().any(|layer| layer.indexer.is_some()) {
        tests.extend([KernelTest::Indexer, KernelTest::SparseAttention]);
    }
    tests
}

/// The same, with any drafter's.
fn all_kernel_tests(weights: &Weights, options: &Options) -> Vec<KernelTest> {
    let mut tests = kernel_tests(weights);
    for test in options.guessing.drafter.iter().flat_map(|drafter| kernel_tests(&drafter.weights)) {
        if !tests.contains(&test) {
            tests.push(test);
        }
    }
    tests
}

impl Hardware {
    pub(crate) fn open(weights: &Weights, options: &Options) -> Result<Self> {
        options.validate()?;
        let adapter = find_adapter(&options.device)?;
        let gpu =
            adapter.map(|adapter| Gpu::open_checked(&adapter, &all_kernel_tests(weights, options))).transpose()?;
        let hardware = Self::new(gpu, options.threads)?;
        if options.device == DeviceChoice::Auto { hardware.or_faster_cpu(weights, options) } else { Ok(hardware) }
    }

    pub(crate) fn borrow(device: &BorrowedDevice, weights: &Weights, options: &Options) -> Result<Self> {
        options.validate()?;
        let again = |tuning| Gpu::borrow_with(device, tuning);
        let gpu = Gpu::borrow(device)?.with_working_kernels(&all_kernel_tests(weights, options), again)?;
        Ok(Self { borrowed: Some(device.clone()), ..Self::new(Some(gpu), options.threads)? })
    }

    pub(crate) fn new(gpu: Option<Gpu>, threads: Option<usize>) -> Result<Self> {
        let pool = Pool::new(threads.unwrap_or_else(default_threads))?;
        let ram = Ram::for_process();
        let machine = Machine {
            name: gpu.as_ref().map_or_else(|| format!("CPU ({})", simd_name()), |gpu| gpu.info.name.clone()),
            threads: pool.threads(),
            available_ram: ram.available,
            // Windows lets a program pin half of the RAM. Elsewhere only the system's own needs set a limit.
            pinned_limit: ram.total / 16 * if cfg!(windows) { 7 } else { 14 },
            gpu: gpu.as_ref().map(|gpu| gpu.memory.clone()),
            workspace_rules: WORKSPACE_RULES,
            rates: None,
        };
        Ok(Self { machine, gpu: gpu.map(Arc::new), pool: Arc::new(pool), why_cpu: None, borrowed: None })
    }

    /// Chooses for a user who named no device. An integrated GPU must be measured to be faster than the CPU.
    pub(crate) fn or_faster_cpu(mut self, weights: &Weights, options: &Options) -> Result<Self> {
        let Some(memory) = &self.machine.gpu else { return Ok(Self { why_cpu: Some(why_no_gpu()), ..self }) };
        if !memory.unified {
            return Ok(self);
        }
        if self.machine.rates.is_none() {
            let limits = [memory.free, options.vram_budget, options.ram_budget].into_iter().flatten();
            self.measure(limits.fold(self.machine.available_ram, u64::min), Workload::of(weights))?;
        }
        if !prefers_cpu(weights, &self.machine, options) {
            return Ok(self);
        }
        let name = &self.machine.name;
        let why_cpu = Some(format!("the CPU was measured to be faster than {name}: name that device to use it anyway"));
        drop(self);
        Ok(Self { why_cpu, ..Self::new(None, options.threads)? })
    }

    /// Takes no more VRAM than `budget`.
    pub(crate) fn measure(&mut self, budget: u64, workload: Workload) -> Result<()> {
        let reserve = self.gpu.as_ref().map_or(0, |gpu| gpu.memory.driver_reserve);
        let room = usize::try_from(budget).unwrap_or(usize::MAX).saturating_sub(reserve);
        self.machine.rates = Some(lanes::rates(&self.machine, self.gpu.as_deref(), &self.pool, room, workload)?);
        Ok(())
    }

    /// Keeps the errors of `work` on a borrowed device from the application's handler.
    pub(super) fn catching_errors(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        match &self.borrowed {
            Some(device) => device.catching_errors(work),
            None => work(),
        }
    }

    /// What the user should know of the device.
    pub(crate) fn note(&self) -> Option<String> {
        self.gpu.as_ref().map_or(&self.why_cpu, |gpu| &gpu.fallback).clone()
    }
}
