//! Lists and measures the machine's devices, for `emberline devices`.

use std::collections::BTreeMap;

use serde::Serialize;
use wgpu::{Adapter, DeviceType};

use super::hardware::Hardware;
use crate::Result;
use crate::cpu::{Ram, simd_name};
use crate::format::block::Format;
use crate::gpu::check::KernelTest;
use crate::gpu::{Gpu, adapters, choose, heaps};
use crate::lanes::Workload;
use crate::plan::{DeviceChoice, Lane};

#[derive(Serialize)]
pub(crate) struct DeviceListing {
    /// The number that `--device` takes. The CPU back end has none.
    pub index: Option<usize>,
    pub name: String,
    pub kind: &'static str,
    pub backend: String,
    pub is_default: bool,
    pub memory_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// The optional features that the kernels use.
    pub features: Vec<&'static str>,
    pub lane_bytes_per_second: BTreeMap<Lane, f64>,
    /// Why it could not be opened or measured.
    pub problem: Option<String>,
}

/// Every adapter, then the CPU back end.
pub(crate) fn list_devices(threads: Option<usize>) -> Vec<DeviceListing> {
    let adapters = adapters();
    let infos: Vec<_> = adapters.iter().map(Adapter::get_info).collect();
    let default = choose(&adapters, &DeviceChoice::Auto).unwrap_or_default();
    let ram = Ram::for_process();
    let list = |index: Option<usize>| {
        let (adapter, info) = (index.map(|index| &adapters[index]), index.map(|index| &infos[index]));
        let (memory_bytes, free_bytes) = match adapter {
            Some(adapter) => heaps(adapter).map_or((None, None), |heaps| (Some(heaps.total), heaps.free)),
            None => (Some(ram.total), Some(ram.available)),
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
    let mut listings: Vec<_> = (0..adapters.len()).map(Some).chain([None]).map(list).collect();
    if !listings.iter().any(|listing| listing.is_default) {
        listings[adapters.len()].is_default = true;
    }
    listings
}

impl DeviceListing {
    fn measure(&mut self, adapter: Option<&Adapter>, threads: Option<usize>) -> Result<()> {
        // The probe's weights are in this format.
        let tests = KernelTest::for_formats(&[Format::Q4_0], &[]);
        let gpu = adapter.map(|adapter| Gpu::open_checked(adapter, &tests)).transpose()?;
        let mut hardware = Hardware::new(gpu, threads)?;
        if let Some(Gpu { tuning, .. }) = hardware.gpu.as_deref() {
            let features = [
                ("subgroups", tuning.subgroup_width > 0),
                ("integer-dot", tuning.integer_dot),
                ("cooperative-matrix", tuning.matrix_side > 0),
            ];
            self.features = features.into_iter().filter_map(|(name, used)| used.then_some(name)).collect();
        }
        hardware.measure(self.free_bytes.unwrap_or(0), Workload::LARGE_DENSE)?;
        if let Some(rates) = hardware.machine.rates {
            if hardware.machine.gpu.is_some_and(|memory| memory.unified) && rates.cpu_is_faster() {
                self.is_default = false;
            }
            self.lane_bytes_per_second.insert(Lane::Cpu, rates.cpu);
            self.lane_bytes_per_second.extend(adapter.map(|_| (Lane::Staged, rates.staged)));
            self.lane_bytes_per_second.extend(rates.direct.map(|direct| (Lane::Direct, direct.alone)));
        }
        Ok(())
    }
}
