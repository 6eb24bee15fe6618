//! File formats: containers, block formats and the hub.

#[cfg(test)]
mod allocations;
#[cfg(feature = "cli")]
pub(crate) mod at_hand;
pub(crate) mod block;
pub(crate) mod choice;
pub(crate) mod file;
pub(crate) mod gguf;
#[cfg(feature = "hub")]
pub(crate) mod hub;
pub(crate) mod json;
pub(crate) mod locate;
#[cfg(test)]
pub(crate) mod mutation;
mod ollama;
pub(crate) mod pairs;
pub(crate) mod prepared;
pub(crate) mod replacement;
pub(crate) mod safetensors;
pub(crate) mod session;
mod stores;
pub(crate) mod tensor;
pub(crate) mod torch;
