//! The arithmetic of one thread, in a variant for each instruction set.
//!
//! The SIMD kernels are written once, over `vector::Vector`. They read through raw pointers, which is
//! sound because a `RowList` and a `Tile` have had their bounds checked, and each kernel checks the rest
//! on entry. A table of them exists only if its instruction set has been detected.
#![allow(unsafe_code)]
#![cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused))]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod block_scales;
mod codebooks;
mod decode;
mod delta;
mod dots;
mod elementwise;
mod groups;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;
mod sums;
#[cfg(test)]
mod tests;
mod vector;

use std::sync::LazyLock;

use super::activations::{ActivationsView, Quad};
use super::disjoint::Tile;
use super::prefetch::Upcoming;
use super::rows::RowList;
use crate::model::Activation;

/// What a result does to the value in its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Write {
    Store,
    Add,
}

impl Write {
    #[inline(always)]
    fn apply(self, place: &mut f32, value: f32) {
        *place = if self == Self::Add { *place + value } else { value };
    }
}

/// What rows are multiplied by: `[token][row]`, with tokens `pitch` apart.
#[derive(Clone, Copy)]
pub(super) struct Factors<'a> {
    pub values: &'a [f32],
    pub pitch: usize,
}

impl<'a> Factors<'a> {
    pub(super) fn single(values: &'a [f32]) -> Self {
        Self { values, pitch: values.len() }
    }
}

/// What one token brings to one head of the delta rule.
pub(super) struct DeltaStep<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    /// What the matrix is multiplied by first.
    pub decay: f32,
    /// How far the matrix's value for the key then moves towards `value`, from 0 to 1.
    pub beta: f32,
}

/// One variant of every kernel.
#[derive(Clone, Copy)]
pub(super) struct Kernels {
    pub name: &'static str,
    /// GEMV, or GEMM for many tokens: writes each row's dot product with each token, as `[token][row]`.
    pub dots: fn(RowList<'_>, ActivationsView<'_>, &mut Tile<'_>, Write, &mut Upcoming),
    /// Transposed GEMV: writes each token's sum of scaled rows, as `[token][column]`, for whole groups from the given
    /// column on. The sum is complete before it meets the old value.
    pub sums: fn(RowList<'_>, usize, Factors<'_>, &mut Tile<'_>, Write, &mut Upcoming),
    /// Rounds floats to whole quads. A value that is not finite makes its group's scale so too.
    pub quantise: fn(&[f32], &mut [Quad]),
    /// Replaces each gate with its activation times its up.
    pub activate: fn(Activation, &mut [f32], &[f32]),
    /// Scales whole groups of scores, raises the peak to the largest, and replaces each with `exp(score - peak)`.
    /// Returns their sum.
    pub exponentiate: fn(&mut [f32], f32, &mut f32) -> f32,
    /// Advances a head's `[key][value]` matrix over one or more tokens, and writes its value for each one's query.
    pub delta_rule: fn(&mut [f32], &[DeltaStep<'_>], &mut [f32]),
    /// The wrapping sum of the whole 32-bit words.
    pub checksum: fn(&[u8]) -> u32,
}

impl Kernels {
    /// The SIMD variants that this processor can run, best first.
    fn simd() -> Vec<Self> {
        let detected: &[Option<Self>] = &[
            #[cfg(target_arch = "x86_64")]
            avx512::detect(),
            #[cfg(target_arch = "x86_64")]
            avx2::detect_vnni(),
            #[cfg(target_arch = "x86_64")]
            avx2::detect(),
            #[cfg(target_arch = "aarch64")]
            neon::detect_dotprod(),
            #[cfg(target_arch = "aarch64")]
            neon::detect(),
        ];
        detected.iter().flatten().copied().collect()
    }

    pub(super) fn best() -> &'static Self {
        static BEST: LazyLock<Kernels> = LazyLock::new(|| Kernels::simd().first().copied().unwrap_or(scalar::KERNELS));
        &BEST
    }
}

/// The instruction set that the kernels use on this processor.
pub(crate) fn simd_name() -> &'static str {
    Kernels::best().name
}
