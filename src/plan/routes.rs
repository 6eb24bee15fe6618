//! The records by which experts are chosen and found, as `shaders/lib/experts.wgsl` has them too.

use bytemuck::{Pod, Zeroable};

/// Stands for a slot where there is none.
pub(crate) const ABSENT: u32 = u32::MAX;

/// Where a [`Route`]'s expert comes from: its slot holds it, or is to be filled with it, or the CPU lane runs it.
pub(crate) const CACHED: u32 = 0;
pub(crate) const UPLOADED: u32 = 1;
pub(crate) const ON_HOST: u32 = 2;
/// An earlier token of the pass has the same expert uploaded.
pub(crate) const REUSED: u32 = 3;

/// Each token takes `2^-COOLING` of an expert's heat, and each use adds this much.
pub(crate) const COOLING: u32 = 6;
pub(crate) const HEAT_OF_USE: u32 = 1 << 20;

/// The golden section of a whole share. Steps of it spread evenly.
pub(crate) const ROUNDING_STEP: usize = 2531;

/// The routes that a GPU keeps for a token: one for each of its experts, one whose weight is the shared expert's, and then its
/// guesses of the next mixture's experts. A guess is `UPLOADED` if that layer's cache lacks its expert.
pub(crate) const fn route_pitch(top_k: usize) -> usize {
    2 * top_k + 1
}

/// One of a token's experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Route {
    pub expert: u32,
    pub weight: f32,
    /// The expert's slot in its shard.
    pub slot: u32,
    pub source: u32,
}

/// What the cache knows of an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CacheEntry {
    pub slot: u32,
    pub heat: u32,
}

/// A batch's turn at one expert.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ExpertBatch {
    pub expert: u32,
    /// How many tokens use the expert.
    pub tokens: u32,
    /// The slot that it then enters.
    pub kept_in: u32,
    pub padding: u32,
}
