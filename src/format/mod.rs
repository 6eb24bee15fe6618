//! File formats: containers, block formats and the hub.

pub(crate) mod block;
pub(crate) mod gguf;
mod map;
pub(crate) mod tensor;
