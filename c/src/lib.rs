//! Emberline's interface for C: load a model, chat by callback, cancel, and free.

mod chat;
mod model;
mod status;

pub use chat::*;
pub use model::*;
pub use status::*;
