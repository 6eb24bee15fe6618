//! RAM that the GPU reads over the bus while the CPU reads it too. Neither writes it.

use std::ptr::NonNull;
use std::sync::Arc;

use wgpu::hal::{self, Device as _};

use crate::cpu::HostMemory;
use crate::error::Size;
use crate::gpu::{Binding, Gpu};
use crate::{Error, Result};

pub(crate) struct Pinned {
    /// Keeps `start` valid: it is never destroyed, only dropped.
    binding: Binding,
    start: NonNull<u8>,
}

// SAFETY: the memory is not written after `new`, and belongs to no thread.
unsafe impl Send for Pinned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// What a driver can import is a multiple of this many bytes.
    pub(crate) const STEP: usize = 64 << 10;

    /// Hands `memory` to the driver, which keeps its huge pages, or else copies it into the driver's own.
    pub(crate) fn new(gpu: &Gpu, memory: HostMemory) -> Result<Self> {
        let memory = Arc::new(memory);
        #[cfg(not(target_vendor = "apple"))]
        if let Some(buffer) = super::vulkan::import(&gpu.device, &memory) {
            return Ok(Self { binding: Binding::whole(buffer), start: NonNull::from(&memory[..]).cast() });
        }
        Self::copy_of(gpu, &memory)
    }

    pub(crate) fn copy_of(gpu: &Gpu, bytes: &[u8]) -> Result<Self> {
        let pinned = match gpu.info.backend {
            #[cfg(not(target_vendor = "apple"))]
            wgpu::Backend::Vulkan => Self::mapped::<hal::api::Vulkan>(&gpu.device, bytes),
            #[cfg(target_vendor = "apple")]
            wgpu::Backend::Metal => Self::mapped::<hal::api::Metal>(&gpu.device, bytes),
            #[cfg(windows)]
            wgpu::Backend::Dx12 => Self::mapped::<hal::api::Dx12>(&gpu.device, bytes),
            _ => None,
        };
        let size = Size(bytes.len() as u64);
        pinned.ok_or_else(|| Error::OutOfMemory(format!("{} cannot pin {size} more of RAM", gpu.info.name)))
    }

    /// wgpu refuses to submit a buffer that it knows to be mapped, so this one is mapped beneath it.
    fn mapped<A: hal::Api>(device: &wgpu::Device, bytes: &[u8]) -> Option<Self> {
        let size = bytes.len() as u64;
        let usage = wgpu::BufferUses::MAP_READ | wgpu::BufferUses::STORAGE_READ_ONLY | wgpu::BufferUses::COPY_SRC;
        let descriptor = hal::BufferDescriptor { label: None, size, usage, memory_flags: hal::MemoryFlags::empty() };
        // SAFETY: the buffer is made, mapped and filled within its size on this device before wgpu sees it. It is
        // then either destroyed here or owned by wgpu, with the same size and no usage that it was not made for.
        unsafe {
            let native = device.as_hal::<A>()?;
            let (buffer, _) = native.create_buffer(&descriptor).ok()?;
            let Ok(mapping) = native.map_buffer(&buffer, 0..size) else {
                native.destroy_buffer(buffer);
                return None;
            };
            mapping.ptr.copy_from_nonoverlapping(NonNull::from(bytes).cast(), bytes.len());
            if !mapping.is_coherent {
                native.flush_mapped_ranges(&buffer, std::iter::once(0..size));
            }
            drop(native);
            let buffer = device.create_buffer_from_hal::<A>(buffer, &read_only(size));
            Some(Self { binding: Binding::whole(buffer), start: mapping.ptr })
        }
    }

    pub(crate) fn binding(&self) -> Binding {
        self.binding.clone()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the buffer that owns this memory lives as long as `self`, and kernels only read it.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.binding.bytes) }
    }
}

pub(super) fn read_only(size: u64) -> wgpu::BufferDescriptor<'static> {
    let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC;
    wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false }
}
