//! RAM that the CPU and the GPU both use, with no mapping between their turns.
//!
//! wgpu frees a lost device's buffers inside a poll or a submission, and both then return an error. So this memory is
//! never in use during either, and never after an error. A borrowed device, which others may poll, gets none.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use wgpu::BufferUses;
use wgpu::hal::{self, Device as _};

use crate::cpu::HostMemory;
use crate::error::Size;
use crate::gpu::{Binding, Gpu};
use crate::{Error, Result};

struct Shared {
    /// The buffer, which keeps `start` valid: it is never destroyed, only dropped.
    binding: Binding,
    start: NonNull<u8>,
}

// SAFETY: the memory belongs to no thread, and its owners below hand it out only as constant, as atomic or to one borrower.
unsafe impl Send for Shared {}
// SAFETY: as for `Send`.
unsafe impl Sync for Shared {}

impl Shared {
    /// A copy of `bytes` in the driver's own host memory.
    fn new(gpu: &Gpu, bytes: &[u8], access: BufferUses) -> Result<Self> {
        let shared = match gpu.info.backend {
            _ if gpu.is_borrowed => None,
            #[cfg(not(target_vendor = "apple"))]
            wgpu::Backend::Vulkan => Self::mapped::<hal::api::Vulkan>(&gpu.device, bytes, access),
            #[cfg(target_vendor = "apple")]
            wgpu::Backend::Metal => Self::mapped::<hal::api::Metal>(&gpu.device, bytes, access),
            // On ARM, Direct3D does not let such a heap stay mapped.
            #[cfg(all(windows, not(target_arch = "aarch64")))]
            wgpu::Backend::Dx12 => Self::mapped::<hal::api::Dx12>(&gpu.device, bytes, access),
            _ => None,
        };
        let size = Size(bytes.len() as u64);
        shared.ok_or_else(|| Error::OutOfMemory(format!("{} cannot pin {size} more of RAM", gpu.info.name)))
    }

    /// A copy of `bytes` in a buffer that is mapped beneath wgpu, which refuses to submit one that it knows is mapped.
    fn mapped<A: hal::Api>(device: &wgpu::Device, bytes: &[u8], access: BufferUses) -> Option<Self> {
        let size = bytes.len() as u64;
        let usage = access | BufferUses::MAP_READ | BufferUses::STORAGE_READ_ONLY;
        let descriptor = hal::BufferDescriptor { label: None, size, usage, memory_flags: hal::MemoryFlags::empty() };
        // SAFETY: the buffer is made, mapped and filled within its size on this device before wgpu sees it. It is
        // then either destroyed here or owned by wgpu, with the same size and no usage that it was not made for.
        unsafe {
            let native = device.as_hal::<A>()?;
            let (buffer, _) = native.create_buffer(&descriptor).ok()?;
            let Some(mapping) = native.map_buffer(&buffer, 0..size).ok().filter(|mapping| mapping.is_coherent) else {
                native.destroy_buffer(buffer);
                return None;
            };
            mapping.ptr.copy_from_nonoverlapping(NonNull::from(bytes).cast(), bytes.len());
            drop(native);
            let buffer = device.create_buffer_from_hal::<A>(buffer, &described(size));
            Some(Self { binding: Binding::whole(buffer), start: mapping.ptr })
        }
    }
}

pub(super) fn described(size: u64) -> wgpu::BufferDescriptor<'static> {
    wgpu::BufferDescriptor { label: None, size, usage: wgpu::BufferUsages::STORAGE, mapped_at_creation: false }
}

/// Weights in pinned RAM, which the CPU and the GPU both read and neither writes.
pub(crate) struct Pinned(Shared);

impl Pinned {
    /// What a driver can import is a multiple of this many bytes.
    pub(crate) const STEP: usize = 64 << 10;

    /// Hands `memory` to the driver, which keeps its huge pages, or else copies it into the driver's own.
    pub(crate) fn new(gpu: &Gpu, memory: HostMemory) -> Result<Self> {
        let memory = Arc::new(memory);
        #[cfg(not(target_vendor = "apple"))]
        if !gpu.is_borrowed
            && let Some(buffer) = super::vulkan::import(&gpu.device, &memory)
        {
            return Ok(Self(Shared { binding: Binding::whole(buffer), start: NonNull::from(&memory[..]).cast() }));
        }
        Shared::new(gpu, &memory, BufferUses::empty()).map(Self)
    }

    pub(crate) fn binding(&self) -> Binding {
        self.0.binding.clone()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the buffer that owns this memory lives as long as `self`, and kernels only read it.
        unsafe { std::slice::from_raw_parts(self.0.start.as_ptr(), self.0.binding.bytes) }
    }
}

/// Words in RAM that the CPU or the GPU may write at any time.
pub(in crate::gpu) struct SharedWords(Shared);

impl SharedWords {
    pub(in crate::gpu) fn new(gpu: &Gpu, words: &[u32]) -> Result<Self> {
        Shared::new(gpu, bytemuck::cast_slice(words), BufferUses::STORAGE_READ_WRITE).map(Self)
    }

    pub(in crate::gpu) fn binding(&self) -> Binding {
        self.0.binding.clone()
    }

    pub(in crate::gpu) fn words(&self) -> &[AtomicU32] {
        // SAFETY: the buffer lives as long as `self`, storage buffers are aligned to a word, and the GPU stores whole
        // words, as another thread's atomics would.
        unsafe { std::slice::from_raw_parts(self.0.start.cast().as_ptr(), self.0.binding.bytes / 4) }
    }
}

/// Floats in RAM that the CPU writes, and that the GPU's later submissions read.
pub(crate) struct SharedFloats(Shared);

impl SharedFloats {
    pub(in crate::gpu) fn zeros(gpu: &Gpu, count: usize) -> Result<Self> {
        Shared::new(gpu, &vec![0; 4 * count], BufferUses::empty()).map(Self)
    }

    pub(in crate::gpu) fn binding(&self) -> Binding {
        self.0.binding.clone()
    }

    pub(crate) fn floats(&mut self) -> &mut [f32] {
        // SAFETY: the buffer lives as long as `self`, storage buffers are aligned to a word, and kernels only read it.
        unsafe { std::slice::from_raw_parts_mut(self.0.start.cast().as_ptr(), self.0.binding.bytes / 4) }
    }
}
