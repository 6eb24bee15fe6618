//! A device that the application opened, and goes on using.

use std::sync::{Arc, OnceLock};

use wgpu::{Adapter, Device, ErrorFilter, Queue};

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct BorrowedDevice {
    pub(super) adapter: Adapter,
    pub(super) device: Device,
    pub(super) queue: Queue,
    /// Shared with the [`Gpu`](super::Gpu) that is made of it.
    pub(super) failure: Arc<OnceLock<String>>,
}

impl BorrowedDevice {
    pub(crate) fn new(adapter: Adapter, device: Device, queue: Queue) -> Self {
        Self { adapter, device, queue, failure: Arc::default() }
    }

    /// For one load, which owes nothing to the failures of another.
    pub(crate) fn afresh(&self) -> Self {
        Self { failure: Arc::default(), ..self.clone() }
    }

    /// Keeps the errors of `work` from the application's handler, which panics unless it has been replaced.
    pub(crate) fn catching_errors<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // Bound one by one, so that a panic drops them in the order that wgpu demands.
        let validation = self.device.push_error_scope(ErrorFilter::Validation);
        let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let internal = self.device.push_error_scope(ErrorFilter::Internal);
        let result = work();
        let errors = [internal, memory, validation].map(|scope| pollster::block_on(scope.pop()));
        let Some(error) = errors.into_iter().flatten().next() else { return result };
        let reason = self.failure.get_or_init(|| error.to_string());
        Err(Error::Device(format!("{} failed: {reason}", self.adapter.get_info().name)))
    }
}

/// wgpu raises a device's limits to WebGPU's defaults, unless its adapter cannot reach them.
pub(super) fn check_limits(limits: &wgpu::Limits) -> Result<()> {
    let needed = wgpu::Limits::default();
    let compute = |it: &wgpu::Limits| {
        [
            ("max_storage_buffers_per_shader_stage", it.max_storage_buffers_per_shader_stage),
            ("max_compute_workgroup_storage_size", it.max_compute_workgroup_storage_size),
            ("max_compute_invocations_per_workgroup", it.max_compute_invocations_per_workgroup),
            ("max_compute_workgroup_size_x", it.max_compute_workgroup_size_x),
            ("max_compute_workgroups_per_dimension", it.max_compute_workgroups_per_dimension),
        ]
    };
    match compute(limits).into_iter().zip(compute(&needed)).find(|(has, needs)| has.1 < needs.1) {
        None => Ok(()),
        Some(((name, has), (_, needs))) => {
            Err(Error::Device(format!("the device's {name} is {has}, but {needs} is needed: use another adapter")))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::check_limits;

    #[test]
    fn only_a_device_below_the_default_limits_is_refused() {
        check_limits(&wgpu::Limits::default()).unwrap();
        let refusal = check_limits(&wgpu::Limits::downlevel_defaults()).unwrap_err().to_string();
        assert!(refusal.contains("max_storage_buffers_per_shader_stage is 4"), "{refusal}");
    }
}
