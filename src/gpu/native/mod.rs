//! What safe wgpu does not offer: free VRAM, memory that the CPU and the GPU both read, and quicker shaders.
#![allow(unsafe_code)]

#[cfg(windows)]
mod dx12;
#[cfg(target_vendor = "apple")]
mod metal;
mod shared;
#[cfg(not(target_vendor = "apple"))]
mod vulkan;

pub(crate) use shared::Pinned;
pub(super) use shared::SharedWords;
use wgpu::{Adapter, Device, DeviceDescriptor, Queue};

/// The device's own memory, in bytes.
pub(crate) struct Heaps {
    pub total: u64,
    pub free: Option<u64>,
}

/// `None` if the back end cannot say.
pub(crate) fn heaps(adapter: &Adapter) -> Option<Heaps> {
    cfg_select! {
        target_vendor = "apple" => { metal::heaps(adapter) }
        windows => { vulkan::heaps(adapter).or_else(|| dx12::heaps(adapter)) }
        _ => { vulkan::heaps(adapter) }
    }
}

pub(super) fn open(adapter: &Adapter, descriptor: &DeviceDescriptor) -> Result<(Device, Queue), String> {
    #[cfg(not(target_vendor = "apple"))]
    if let Some(opened) = vulkan::open_for_import(adapter, descriptor) {
        return Ok(opened);
    }
    pollster::block_on(adapter.request_device(descriptor)).map_err(|error| error.to_string())
}

pub(super) fn experimental_features() -> wgpu::ExperimentalFeatures {
    // SAFETY: only cooperative matrices are asked for, and only Emberline's own shaders use them.
    unsafe { wgpu::ExperimentalFeatures::enabled() }
}

/// Compiles one of Emberline's kernels, without the checks that slow its loops.
pub(super) fn trusted_module(device: &Device, label: &str, wgsl: &str) -> wgpu::ShaderModule {
    let descriptor = wgpu::ShaderModuleDescriptor { label: Some(label), source: wgpu::ShaderSource::Wgsl(wgsl.into()) };
    // SAFETY: the source is part of the binary. Its indices, divisors and loop bounds come from the plan, from the
    // batch, which is checked against the context, and from lists that a kernel made. None depends on a weight.
    unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) }
}

pub(super) fn pipeline_cache(device: &Device, data: Option<&[u8]>) -> wgpu::PipelineCache {
    // SAFETY: `data` is what `PipelineCache::get_data` gave, from a file that is replaced whole or not at all.
    // wgpu checks its header against the device, and `fallback` ignores it if they differ.
    unsafe { device.create_pipeline_cache(&wgpu::PipelineCacheDescriptor { label: None, data, fallback: true }) }
}
