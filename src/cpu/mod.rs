//! The CPU back end: a thread pool, scalar twins of every kernel, and SIMD kernels.
//!
//! The steps here share work among threads; `kernels` does the arithmetic on one thread.
//! No step allocates, and each gives the same bits every time for a given number of threads.

mod activations;
mod attention;
mod bandwidth;
mod cores;
mod delta_net;
mod disjoint;
pub(crate) mod expert_cache;
mod feed_forward;
mod indexer;
mod kernels;
mod latent;
mod listed;
mod mamba;
mod memory;
mod multiply;
mod ngrams;
mod norms;
mod pool;
mod prefetch;
mod ram;
mod route;
mod rows;
mod sketch;
mod stages;
mod streaming;
mod streams;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

pub(crate) use activations::Activations;
pub(crate) use attention::{Attention, LayerCache, Places, Rotations, TreeMask};
pub(crate) use bandwidth::read_bandwidth;
pub(crate) use cores::default_threads;
pub(crate) use delta_net::{DeltaNet, LayerStates};
pub(crate) use disjoint::Disjoint;
pub(crate) use feed_forward::{FeedForward, Units};
pub(crate) use indexer::{BlockSelector, Indexer};
pub(crate) use kernels::{Write, simd_name};
pub(crate) use latent::{ByHead, Latent, multiply_heads};
pub(crate) use listed::{BATCH as LISTED_BATCH, multiply_listed};
pub(crate) use mamba::Mamba;
pub(crate) use memory::{HostMemory, ask_for_huge_pages};
pub(crate) use multiply::multiply;
pub(crate) use ngrams::Ngrams;
pub(crate) use norms::{
    add_scaled, add_to_each, cap_softly, normalise, normalise_heads, normalise_unweighted, sigmoid,
};
pub(crate) use pool::Pool;
pub(crate) use ram::Ram;
pub(crate) use route::route;
pub(crate) use rows::Rows;
pub(crate) use sketch::{KEY_BITS, Sketcher};
pub(crate) use streaming::copy_streaming;
pub(crate) use streams::Streams;
