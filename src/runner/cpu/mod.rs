//! The forward pass on the CPU back end.

mod attention;
mod backend;
mod cache;
mod commit;
mod ffn;
mod indexer;
mod moe;
mod post_norms;
mod recurrent;
mod state;
mod steps;
mod streams;

pub(super) use backend::CpuBackend;
