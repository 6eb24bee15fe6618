//! Runs language models that do not fit in the GPU's memory, on any vendor's GPU.

mod cpu;

mod error;

mod format;

mod model;

mod text;

pub use error::{Error, Result};
pub use model::Quantisation;
pub use text::{Message, Role, Sampling};
