//! A loaded model, and the forward pass.

mod forward;
mod hardware;
mod meter;
mod network;
mod on_cpu;
mod on_gpu;
#[cfg(test)]
mod tests;

pub(crate) use hardware::{DeviceListing, list_devices};
pub(crate) use meter::Traffic;
pub(crate) use network::Network;
pub(crate) use on_gpu::Profile;
