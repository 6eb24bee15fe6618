//! Opens the chosen device, and describes it to the planner and to the user.

use std::collections::BTreeMap;

use serde::Serialize;
use wgpu::{Adapter, DeviceType};

use crate::cpu::{Pool, default_threads, simd_name};
use crate::gpu::{BorrowedDevice, Gpu, adapters, choose, find_adapter, heaps};
use crate::plan::{DeviceChoice, Lane, Machine, Options};
use crate::{Result, cold};

/// For a system that will not say.
const ASSUMED_RAM: u64 = 8 << 30;

pub(super) struct Hardware {
    pub machine: Machine,
    pub gpu: Option<Gpu>,
    pub pool: Pool,
}

/// In bytes: all of it, and what is available. A limit on the process's control group counts.
fn ram() -> (u64, u64) {
    let memory = sysinfo::MemoryRefreshKind::nothing().with_ram();
    let Ok(mut system) = sysinfo::System::new_with_specifics(sysinfo::RefreshKind::nothing().with_memory(memory))
    else {
        return (ASSUMED_RAM, ASSUMED_RAM);
    };
    let own_limits = sysinfo::get_current_pid().ok().and_then(|pid| {
        let nothing = sysinfo::ProcessRefreshKind::nothing().without_tasks();
        system.refresh_processes_specifics(sysinfo::ProcessesToUpdate::Some(&[pid]), false, nothing);
        system.process(pid)?.cgroup_limits()
    });
    let limit = own_limits.or_else(|| system.cgroup_limits()).map_or(u64::MAX, |limits| limits.total_memory);
    let total = limit.min(system.total_memory());
    (total, system.available_memory().min(total))
}

impl Hardware {
    pub(super) fn open(options: &Options) -> Result<Self> {
        options.validate()?;
        let gpu = find_adapter(&options.device)?.as_ref().map(Gpu::open_checked).transpose()?;
        Self::new(gpu, options.threads)
    }

    pub(super) fn borrow(device: &BorrowedDevice, options: &Options) -> Result<Self> {
        options.validate()?;
        let again = |tuning| {
            let mut gpu = Gpu::borrow(device)?;
            gpu.tuning = tuning;
            Ok(gpu)
        };
        Self::new(Some(Gpu::borrow(device)?.with_working_kernels(again)?), options.threads)
    }

    pub(super) fn new(gpu: Option<Gpu>, threads: Option<usize>) -> Result<Self> {
        let pool = Pool::new(threads.unwrap_or_else(default_threads))?;
        let (total_ram, available_ram) = ram();
        let machine = Machine {
            name: gpu.as_ref().map_or_else(|| format!("CPU ({})", simd_name()), |gpu| gpu.info.name.clone()),
            threads: pool.threads(),
            available_ram,
            // Windows lets a program pin half of the RAM. Elsewhere only the system's own needs set a limit.
            pinned_limit: total_ram / 16 * if cfg!(windows) { 7 } else { 14 },
            gpu: gpu.as_ref().map(|gpu| gpu.memory.clone()),
            rates: None,
        };
        Ok(Self { machine, gpu, pool })
    }

    /// Takes no more VRAM than `budget`.
    pub(super) fn measure(&mut self, budget: u64, by_neuron: bool) -> Result<()> {
        let reserve = self.gpu.as_ref().map_or(0, |gpu| gpu.memory.driver_reserve);
        let room = usize::try_from(budget).unwrap_or(usize::MAX).saturating_sub(reserve);
        self.machine.rates = Some(cold::rates(&self.machine, self.gpu.as_ref(), &self.pool, room, by_neuron)?);
        Ok(())
    }
}

#[derive(Serialize)]
pub(crate) struct DeviceListing {
    /// For `--device INDEX`. The CPU back end has none.
    pub index: Option<usize>,
    pub name: String,
    pub kind: &'static str,
    pub backend: String,
    pub is_default: bool,
    pub memory_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// The optional ones that the kernels use.
    pub features: Vec<&'static str>,
    pub lane_bytes_per_second: BTreeMap<Lane, f64>,
    /// Why it could not be opened or measured.
    pub problem: Option<String>,
}

/// Every adapter, then the CPU back end.
pub(crate) fn list_devices(threads: Option<usize>) -> Vec<DeviceListing> {
    let adapters = adapters();
    let infos: Vec<_> = adapters.iter().map(Adapter::get_info).collect();
    let default = choose(&infos, &DeviceChoice::Auto).unwrap_or_default();
    let list = |index: Option<usize>| {
        let (adapter, info) = (index.map(|index| &adapters[index]), index.map(|index| &infos[index]));
        let (memory_bytes, free_bytes) = match adapter {
            Some(adapter) => heaps(adapter).map_or((None, None), |heaps| (Some(heaps.total), heaps.free)),
            None => Some(ram()).unzip(),
        };
        let mut listing = DeviceListing {
            index,
            name: info.map_or_else(|| "CPU".into(), |info| info.name.clone()),
            kind: info.map_or("cpu", |info| match info.device_type {
                DeviceType::DiscreteGpu => "discrete",
                DeviceType::IntegratedGpu => "integrated",
                DeviceType::VirtualGpu => "virtual",
                DeviceType::Cpu => "software",
                DeviceType::Other => "other",
            }),
            backend: info.map_or_else(|| simd_name().into(), |info| info.backend.to_string()),
            is_default: index == default,
            memory_bytes,
            free_bytes,
            features: Vec::new(),
            lane_bytes_per_second: BTreeMap::new(),
            problem: None,
        };
        listing.problem = listing.measure(adapter, threads).err().map(|error| error.to_string());
        listing
    };
    (0..adapters.len()).map(Some).chain([None]).map(list).collect()
}

impl DeviceListing {
    fn measure(&mut self, adapter: Option<&Adapter>, threads: Option<usize>) -> Result<()> {
        let mut hardware = Hardware::new(adapter.map(Gpu::open_checked).transpose()?, threads)?;
        if let Some(Gpu { tuning, .. }) = &hardware.gpu {
            let features = [
                ("subgroups", tuning.subgroup_width > 0),
                ("integer-dot", tuning.integer_dot),
                ("cooperative-matrix", tuning.matrix_side > 0),
            ];
            self.features = features.into_iter().filter_map(|(name, used)| used.then_some(name)).collect();
        }
        hardware.measure(self.free_bytes.unwrap_or(0), false)?;
        if let Some(rates) = hardware.machine.rates {
            self.lane_bytes_per_second.insert(Lane::Cpu, rates.cpu);
            self.lane_bytes_per_second.extend(adapter.map(|_| (Lane::Staged, rates.staged)));
            self.lane_bytes_per_second.extend(rates.direct.map(|direct| (Lane::Direct, direct.alone)));
        }
        Ok(())
    }
}
