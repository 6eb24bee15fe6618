//! DXGI's memory budget.

use wgpu::Adapter;
use wgpu::hal::api::Dx12;
use windows::Win32::Graphics::Dxgi::{DXGI_MEMORY_SEGMENT_GROUP_LOCAL, DXGI_QUERY_VIDEO_MEMORY_INFO};

use super::Heaps;

/// The local group is a card's VRAM, or all that an integrated GPU may use. Past its budget, Windows pages.
pub(super) fn heaps(adapter: &Adapter) -> Option<Heaps> {
    let mut memory = DXGI_QUERY_VIDEO_MEMORY_INFO::default();
    // SAFETY: the adapter is only queried, its first node always exists, and `memory` outlives the call.
    let description = unsafe {
        let native = adapter.as_hal::<Dx12>()?;
        native.as_raw().QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &mut memory).ok()?;
        native.as_raw().GetDesc1().ok()?
    };
    let total = memory.Budget.max(description.DedicatedVideoMemory as u64);
    Some(Heaps { total, free: Some(memory.Budget.saturating_sub(memory.CurrentUsage)) })
}
