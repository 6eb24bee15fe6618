//! Runs language models that do not fit in the GPU's memory, on any vendor's GPU.

mod cold;
mod cpu;
mod engine;
mod error;
mod format;
mod gpu;
mod model;
mod plan;
mod text;

pub use error::{Error, Result};
pub use model::Quantisation;
pub use text::{Message, Role, Sampling};
