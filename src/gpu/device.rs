//! An open GPU.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use wgpu::{Adapter, AdapterInfo, DeviceType, Features};

use super::codebooks::Codebooks;
use super::counter::Counter;
use super::memory::Ledger;
use super::native::Heaps;
use super::pipelines::Pipelines;
use super::{BorrowedDevice, Encoded, MappedBuffer, Tuning, native};
use crate::cpu::Ram;
use crate::plan::{GpuMemory, HostHeap};
use crate::{Error, Result};

const MIB: usize = 1 << 20;
const PAGE: usize = 2 * MIB;
/// The bytes of VRAM that are left for the driver's own tables, shader code and command buffers.
const DRIVER_RESERVE: usize = 96 * MIB;

pub(crate) struct Gpu {
    pub info: AdapterInfo,
    pub tuning: Tuning,
    pub memory: GpuMemory,
    /// Whether the device is the application's, which may poll it at any time and so free a lost one's memory.
    /// No RAM may be pinned on such a device.
    pub is_borrowed: bool,
    /// Says why the tuning is not the device's best, if it is not.
    pub fallback: Option<String>,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) pipelines: Pipelines,
    pub(super) codebooks: Codebooks,
    pub(super) ledger: Arc<Ledger>,
    /// The counter of commands that have run, if the tuning asks for one.
    pub(super) counter: Option<Counter>,
    /// Keeps upload buffers out of the small part of VRAM that the host can map, which they would fill.
    pub(super) uploads_from_ram: bool,
    /// The first thing that went wrong. wgpu would panic instead.
    pub(super) failure: Arc<OnceLock<String>>,
    /// The submissions that still run before a test has one dropped.
    #[cfg(test)]
    pub(super) until_dropped: std::sync::Mutex<Option<usize>>,
}

impl Gpu {
    pub(crate) fn open(adapter: &Adapter) -> Result<Self> {
        Self::open_with(adapter, Tuning::for_device(adapter, adapter.features(), &adapter.limits())?)
    }

    pub(crate) fn open_with(adapter: &Adapter, tuning: Tuning) -> Result<Self> {
        let conveniences = adapter.features() & (Features::TIMESTAMP_QUERY | Features::PIPELINE_CACHE);
        Self::open_within(adapter, tuning, conveniences, adapter.limits())
    }

    pub(super) fn open_within(
        adapter: &Adapter,
        tuning: Tuning,
        conveniences: Features,
        limits: wgpu::Limits,
    ) -> Result<Self> {
        let info = adapter.get_info();
        let heaps = native::heaps(adapter);
        let block = 2 * PAGE as u64;
        let descriptor = wgpu::DeviceDescriptor {
            required_features: tuning.features() | conveniences,
            required_limits: limits,
            experimental_features: native::experimental_features(),
            // By default the allocator takes blocks of 256 MiB, which no budget could count on.
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: block..block },
            ..Default::default()
        };
        let (device, queue) = native::open(adapter, &descriptor)
            .map_err(|reason| Error::Device(format!("{} cannot be opened: {reason}", info.name)))?;

        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| drop(on_error.set(error.to_string()))));
        device.set_device_lost_callback(move |_, message| drop(on_loss.set(format!("it was lost ({message})"))));
        Self::new(adapter, tuning, heaps, (device, queue), failure)
    }

    /// Runs on the application's device, and leaves its callbacks as they are.
    pub(crate) fn borrow(borrowed: &BorrowedDevice) -> Result<Self> {
        let BorrowedDevice { adapter, device, .. } = borrowed;
        Self::borrow_with(borrowed, Tuning::for_device(adapter, device.features(), &device.limits())?)
    }

    pub(crate) fn borrow_with(borrowed: &BorrowedDevice, tuning: Tuning) -> Result<Self> {
        super::borrowed::check_limits(&borrowed.device.limits())?;
        let BorrowedDevice { adapter, device, queue, failure } = borrowed.clone();
        let mut gpu = Self::new(&adapter, tuning, native::heaps(&adapter), (device, queue), failure)?;
        gpu.is_borrowed = true;
        Ok(gpu)
    }

    fn new(
        adapter: &Adapter,
        tuning: Tuning,
        heaps: Option<Heaps>,
        (device, queue): (wgpu::Device, wgpu::Queue),
        failure: Arc<OnceLock<String>>,
    ) -> Result<Self> {
        let (info, limits) = (adapter.get_info(), device.limits());
        let software = info.device_type == DeviceType::Cpu;
        let size = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        // Imported memory is the process's own, and so is all of a software adapter's.
        let pins_freely = software || native::can_import(&device);
        let memory = GpuMemory {
            free: heaps.and_then(|heaps| heaps.free),
            host_heap: heaps.filter(|_| !pins_freely).map_or(HostHeap::Unlimited, |heaps| heaps.host),
            set_aside: heaps.map_or(0, |heaps| heaps.set_aside(&info, Ram::physical().total)),
            shared_with_cpu: info.device_type != DeviceType::DiscreteGpu,
            unified: info.device_type == DeviceType::IntegratedGpu,
            driver_reserve: if software { 0 } else { DRIVER_RESERVE },
            page: if software { 256 } else { PAGE },
            // The kernels count bytes in 31 bits.
            binding_limit: size(limits.max_storage_buffer_binding_size.min(i32::MAX as u64)),
            buffer_limit: size(limits.max_buffer_size),
            workgroup_threads: limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x)
                as usize,
            has_spare_binding: limits.max_storage_buffers_per_shader_stage >= 16,
            guesses_experts: tuning.guesses_experts,
            workgroup_bytes: tuning.workgroup_bytes,
            has_matrix_units: tuning.matrix_side > 0,
        };
        let pipelines = Pipelines::new(&device, &info);
        let mut gpu = Self {
            info,
            tuning,
            memory,
            is_borrowed: false,
            fallback: None,
            device,
            queue,
            pipelines,
            codebooks: Codebooks::default(),
            ledger: Arc::default(),
            counter: None,
            uploads_from_ram: heaps.is_some_and(|heaps| heaps.has_small_bar),
            failure,
            #[cfg(test)]
            until_dropped: Default::default(),
        };
        if tuning.counts_commands {
            gpu.counter = Some(Counter::new(&gpu)?);
        }
        Ok(gpu)
    }

    pub(crate) fn is_software(&self) -> bool {
        self.info.device_type == DeviceType::Cpu
    }

    /// Whether RAM can be pinned at all. On ARM, Direct3D does not let such memory stay mapped.
    pub(crate) fn can_pin(&self) -> bool {
        let is_forbidden = cfg!(target_arch = "aarch64") && self.info.backend == wgpu::Backend::Dx12;
        !self.is_borrowed && !is_forbidden
    }

    /// How long to keep the GPU busy before trusting a timing, since an idle GPU lowers its clocks.
    pub(crate) fn warm_up_time(&self) -> Duration {
        Duration::from_millis(if self.is_software() { 0 } else { 400 })
    }

    /// Fails if the device is lost, or has refused a command.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |reason| Err(self.fail(reason)))
    }

    /// Marks the device as failed, and gives the error for its first failure.
    pub(crate) fn fail(&self, reason: impl ToString) -> Error {
        Error::Device(format!("{} failed: {}", self.info.name, self.failure.get_or_init(|| reason.to_string())))
    }

    pub(crate) fn submit(&self, commands: impl IntoIterator<Item = Encoded>) -> Result<Submission> {
        let mut reports = false;
        let commands = commands.into_iter().map(|encoded| {
            reports |= self.counter.as_ref().is_some_and(|counter| counter.note(&encoded));
            encoded.commands
        });
        #[cfg(test)]
        let commands = self.unless_dropped(commands);
        let submission = Submission(self.queue.submit(commands));
        self.check()?;
        if reports && let Some(counter) = &self.counter {
            counter.claim_report(submission.clone());
        }
        Ok(submission)
    }

    /// Runs the callbacks of finished work, after waiting for a submission if one is given.
    /// Returns whether all work is done.
    pub(super) fn poll(&self, wait_for: Option<&Submission>) -> Result<bool> {
        let wait = |it: &Submission| wgpu::PollType::Wait { submission_index: it.0.clone(), timeout: None };
        let status = self.device.poll(wait_for.map_or(wgpu::PollType::Poll, wait)).map_err(|error| self.fail(error))?;
        self.check()?;
        Ok(status.is_queue_empty())
    }

    /// Fails if the device is lost. A borrowed one tells that only by refusing to map a buffer.
    pub(crate) fn ping(&self) -> Result<()> {
        let mapped_buffer = MappedBuffer::for_download(self, 4)?;
        mapped_buffer.claim(self.submit([])?);
        mapped_buffer.read(self, |_| ())
    }

    /// Waits for all work, and so frees the buffers that were dropped. Fails if some of the work was skipped.
    pub(crate) fn finish(&self) -> Result<()> {
        let report = self.counter.is_some().then(|| {
            let mut encoder = self.encoder();
            encoder.collect_receipts();
            encoder.report();
            encoder.finish()
        });
        self.poll(Some(&self.submit(report)?))?;
        self.verify_count()
    }
}

impl Drop for Gpu {
    /// A device that lives on frees buffers only when it is next polled.
    fn drop(&mut self) {
        if self.is_borrowed {
            let _ = self.poll(Some(&Submission::default()));
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Submission(Option<wgpu::SubmissionIndex>);
