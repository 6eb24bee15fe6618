//! The forward pass on a GPU: recorded once for each size of batch, and executed for each batch.
//!
//! Each block's file declares the buffers that it needs, beside the code that records it.

mod attention;
mod backend;
mod batch_io;
mod batching;
mod buffers;
mod executor;
mod expert_prefetch;
mod expert_runs;
mod expert_upload;
mod ffn;
mod graph;
mod head;
mod host;
mod indexer;
mod latent;
mod listed;
mod moe;
mod mtp;
mod pages;
mod post_norms;
mod posting;
mod recorder;
mod recording;
mod recurrent;
mod results;
mod selectors;
mod steps;
mod streams;
mod submitter;
mod tap;
mod workspace;

pub(super) use backend::GpuBackend;
pub(super) use recording::Recording;
pub(crate) use workspace::WORKSPACE_RULES;
