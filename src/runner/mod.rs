//! Runs a batch of rows through a model's weights. It remembers no text: the engine says where each row's pages are.

mod backend;
mod batch;
mod capture;
mod cpu;
mod devices;
mod forward;
mod gpu;
mod hardware;
mod inputs;
mod load;
mod meter;
mod model_runner;
mod mtp_rows;
mod ngram_rows;
mod profile;
mod swap;

pub(crate) use batch::{Batch, BatchLimits, OutputRow, Row, Scores, Segment, Sharing};
pub(crate) use capture::{CaptureRequest, Trace};
pub(crate) use devices::{DeviceListing, list_devices};
#[cfg(test)]
pub(crate) use gpu::WORKSPACE_RULES;
pub(crate) use hardware::Hardware;
#[cfg(test)]
pub(crate) use hardware::kernel_tests;
pub(crate) use load::{OnLoad, plan_only};
pub(crate) use meter::{LayerTraffic, Traffic};
pub(crate) use model_runner::Runner;
pub(crate) use profile::Profile;
