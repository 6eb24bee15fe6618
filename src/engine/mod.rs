//! A loaded model: its public face, the scheduler, and the one step that everything drives.

mod activity;
mod batch_room;
mod builder;
mod by_layer;
pub(crate) mod check;
mod evaluator;
mod event;
mod files;
mod generation;
mod growth;
mod history;
mod job;
mod loaded;
mod model;
mod placement;
pub(crate) mod preview;
mod progress;
mod prompt;
mod reply;
mod reply_options;
mod scheduler;
mod session;
mod step;
#[cfg(test)]
mod tests;
mod thresholds;
mod turns;

pub use activity::{Activity, LayerActivity};
pub use builder::ModelBuilder;
pub(crate) use by_layer::ByLayer;
pub(crate) use evaluator::Evaluator;
pub use event::{Event, FinishReason, Statistics};
pub(crate) use files::{ModelFiles, fetch};
pub(crate) use growth::{CONTEXT_STEP, Growth};
pub use model::Model;
pub use placement::Plan;
pub use progress::Progress;
pub(crate) use progress::{OnProgress, on_load};
pub(crate) use prompt::Prompt;
pub use reply::Reply;
pub use reply_options::ReplyOptions;
pub use session::Session;
pub(crate) use step::Engine;
