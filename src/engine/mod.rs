//! A loaded model, and the forward pass.

mod activity;
mod adaptive;
mod builder;
mod by_layer;
mod forward;
mod hardware;
mod meter;
mod model;
mod network;
mod on_cpu;
mod on_gpu;
mod placement;
mod reply;
mod session;
#[cfg(test)]
mod tests;

pub use activity::{Activity, LayerActivity};
pub use builder::{ModelBuilder, Progress};
pub(crate) use builder::{ModelFiles, OnProgress, fetch, load_network};
pub(crate) use by_layer::{ByLayer, Trace};
pub(crate) use hardware::{DeviceListing, list_devices};
pub use model::Model;
pub(crate) use network::Network;
pub(crate) use on_gpu::Profile;
pub use placement::Plan;
pub use reply::{Event, FinishReason, Reply, ReplyOptions, Statistics};
pub(crate) use session::Prompt;
pub use session::Session;
