//! The forward pass on the CPU back end.

mod backend;
mod cache;
mod ffn;
mod moe;
mod state;
mod steps;

pub(super) use backend::CpuBackend;
