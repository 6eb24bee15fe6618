//! Runs language models that do not fit in the GPU's memory, on any vendor's GPU.
//!
//! Load a [`Model`], start a [`Session`], and iterate over its [`Reply`]:
//!
//! ```no_run
//! use emberline::{Event, Message, Model, ReplyOptions};
//!
//! let model = Model::builder("smollm2-360m").vram_budget(4 << 30).load()?;
//! let mut session = model.session()?;
//! for event in session.chat(&[Message::user("Why is the sky blue?")], &ReplyOptions::default())? {
//!     if let Event::Text(text) = event? {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), emberline::Error>(())
//! ```
//!
//! The library needs no async runtime, prints nothing, and touches the network only for a model on the hub.

// The commands and the hub use more of the engine than the public API does. The default build still finds what none uses.
#![cfg_attr(not(all(feature = "cli", feature = "hub")), allow(dead_code, unused_imports))]

mod cancel;
#[cfg(feature = "cli")]
mod cli;
mod cpu;
mod engine;
mod error;
mod format;
mod gpu;
mod kv;
mod lanes;
mod model;
mod plan;
mod runner;
#[cfg(feature = "cli")]
mod server;
mod text;
#[cfg(feature = "cli")]
mod tools;

pub use cancel::Cancel;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::run_command_line;
pub use engine::{
    Activity, Draft, Event, FinishReason, LayerActivity, Model, ModelBuilder, ModelInfo, OwnedReply, Plan, Progress,
    Reply, ReplyOptions, Session, Statistics, catalogue,
};
pub use error::{Error, Result};
pub use model::{CacheType, Quantisation};
pub use plan::Lane;
pub use text::{Logprobs, Message, Role, Sampling, Tool, ToolCall, ToolChoice};
/// The version of wgpu that [`ModelBuilder::wgpu_device`] takes.
pub use wgpu;

/// Compiles the examples in the README and the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/library.md")]
struct Manual;
