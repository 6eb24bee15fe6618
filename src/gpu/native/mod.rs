//! What safe wgpu does not offer: free VRAM, memory that the CPU and the GPU both read, and quicker shaders.
#![allow(unsafe_code)]

#[cfg(windows)]
mod dx12;
#[cfg(target_vendor = "apple")]
mod metal;
#[cfg(all(test, target_os = "linux"))]
mod radv_layers;
#[cfg(all(test, target_os = "linux"))]
mod radv_tests;
mod shared;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;
#[cfg(not(target_vendor = "apple"))]
mod vulkan_heaps;

pub(super) use shared::SharedWords;
pub(crate) use shared::{Pinned, SharedFloats};
use wgpu::{Adapter, AdapterInfo, Device, DeviceDescriptor, DeviceType, Queue};

use crate::plan::HostHeap;

/// AMD's PCI vendor id.
const AMD: u32 = 0x1002;

/// The memory that can be allocated on a device, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Heaps {
    /// The size of the heap that serves as VRAM.
    pub total: u64,
    pub free: Option<u64>,
    pub host: HostHeap,
    /// The sizes of all heaps together, whether or not they can be used.
    pub all_heaps: u64,
    /// The host can map only a small part of VRAM, which is a heap of its own.
    pub has_small_bar: bool,
}

impl Heaps {
    /// The least bytes that firmware must have set aside for an integrated GPU, out of sight of a system with `ram`
    /// bytes. AMD's heaps add up to that and a part of RAM. Other makers' may count the same memory twice.
    pub(super) fn set_aside(&self, info: &AdapterInfo, ram: u64) -> u64 {
        if info.vendor != AMD || info.device_type != DeviceType::IntegratedGpu {
            return 0;
        }
        let in_use = self.total.saturating_sub(self.free.unwrap_or(self.total));
        self.all_heaps.saturating_sub(ram).min(self.total).saturating_sub(in_use)
    }
}

/// The adapter's heaps, or `None` if its back end cannot say.
pub(crate) fn heaps(adapter: &Adapter) -> Option<Heaps> {
    cfg_select! {
        target_vendor = "apple" => { metal::heaps(adapter) }
        windows => { vulkan_heaps::heaps(adapter).or_else(|| dx12::heaps(adapter)) }
        _ => { vulkan_heaps::heaps(adapter) }
    }
}

pub(super) fn open(adapter: &Adapter, descriptor: &DeviceDescriptor) -> Result<(Device, Queue), String> {
    #[cfg(not(target_vendor = "apple"))]
    if let Some(opened) = vulkan::open_for_import(adapter, descriptor) {
        return Ok(opened);
    }
    pollster::block_on(adapter.request_device(descriptor)).map_err(|error| error.to_string())
}

/// Whether the device reads the process's own memory, so that pinning takes nothing from the driver's heaps.
pub(super) fn can_import(_device: &Device) -> bool {
    cfg_select! {
        target_vendor = "apple" => { false }
        _ => { vulkan::can_import(_device) }
    }
}

/// An upload buffer that lies in RAM, or `None` if the driver has no room for it.
pub(super) fn upload_buffer_in_ram(device: &Device, descriptor: &wgpu::BufferDescriptor) -> Option<wgpu::Buffer> {
    #[cfg(not(target_vendor = "apple"))]
    if device.adapter_info().backend == wgpu::Backend::Vulkan {
        return vulkan::upload_buffer_in_ram(device, descriptor);
    }
    // Metal and Direct3D keep every upload buffer in RAM.
    Some(device.create_buffer(descriptor))
}

pub(super) fn experimental_features() -> wgpu::ExperimentalFeatures {
    // SAFETY: only cooperative matrices are asked for, and only Emberline's own shaders use them.
    unsafe { wgpu::ExperimentalFeatures::enabled() }
}

/// Compiles one of Emberline's kernels, without the checks that slow its loops unless it `checks_bounds`.
pub(super) fn trusted_module(device: &Device, label: &str, wgsl: &str, checks_bounds: bool) -> wgpu::ShaderModule {
    let descriptor = wgpu::ShaderModuleDescriptor { label: Some(label), source: wgpu::ShaderSource::Wgsl(wgsl.into()) };
    if checks_bounds {
        return device.create_shader_module(descriptor);
    }
    // SAFETY: the source is part of the binary. Its indices, divisors and loop bounds come from the plan, from the
    // batch, which is checked against the context, and from lists that a kernel made. None depends on a weight.
    unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) }
}

pub(super) fn pipeline_cache(device: &Device, data: Option<&[u8]>) -> wgpu::PipelineCache {
    // SAFETY: `data` is what `PipelineCache::get_data` gave, from a file that is replaced whole or not at all.
    // wgpu checks its header against the device, and `fallback` ignores it if they differ.
    unsafe { device.create_pipeline_cache(&wgpu::PipelineCacheDescriptor { label: None, data, fallback: true }) }
}

#[test]
fn memory_that_firmware_set_aside_is_found_only_on_amds_integrated_gpus() {
    let heaps = |total, host| {
        let (free, all_heaps) = (Some(total - 2), total + host);
        Heaps { total, free, host: HostHeap::Free(host), all_heaps, has_small_bar: false }
    };
    let info = |vendor, kind| AdapterInfo { vendor, ..AdapterInfo::new(kind, wgpu::Backend::Vulkan) };
    let apu = info(AMD, DeviceType::IntegratedGpu);
    // In GiB, a machine of 128 with 96, 64 and next to nothing set aside.
    assert_eq!(heaps(96, 16).set_aside(&apu, 32), 78);
    assert_eq!(heaps(74, 37).set_aside(&apu, 64), 45);
    assert_eq!(heaps(42, 21).set_aside(&apu, 125), 0);
    for other in [info(AMD, DeviceType::DiscreteGpu), info(0x8086, DeviceType::IntegratedGpu)] {
        assert_eq!(heaps(96, 16).set_aside(&other, 32), 0);
    }
}
