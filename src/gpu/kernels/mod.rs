//! Builds the calls of each kernel: its variant, its bindings and its grid.

mod attention;
mod batch;
mod delta_net;
mod epilogue;
mod experts;
mod indexer;
mod input;
mod latent;
mod lists;
mod mamba;
mod matmul;
mod neurons;
mod ngrams;
mod post;
mod post_norms;
mod prefetch;
mod prompt_attention;
mod recurrent;
mod sketch;
mod streams;
#[cfg(test)]
mod tests;

pub(crate) use attention::{Attention, Rotations};
pub(crate) use batch::{BatchRecord, RowRecord};
pub(crate) use epilogue::{Bias, Epilogue};
pub(crate) use experts::{ExpertWork, Experts, LookUp, Moving};
pub(crate) use indexer::{BlockSearch, Indexer};
pub(crate) use input::{FloatRows, Input, Transform};
pub(crate) use latent::{HeadRoutes, LatentRows};
pub(crate) use lists::{CommonNeurons, List, Mask};
pub(crate) use matmul::{GpuRows, NARROW_TOKENS, NARROWEST_TOKENS};
pub(crate) use neurons::{NeuronCounts, NeuronRows, NeuronWork};
pub(crate) use ngrams::Ngrams;
pub(crate) use post_norms::{LayerEmbedding, PostNorm};
pub(crate) use prefetch::Prefetch;
pub(crate) use recurrent::{Recurrent, convolved_width};
pub(crate) use sketch::Sketching;
pub(crate) use streams::Streams;

use super::extent::Height;
use super::{Binding, Call, Tuning};
use crate::format::block::Format;
use crate::plan::{MAX_CHUNK, MAX_SEGMENTS, MAX_TREE_ROWS, SHORT_CHUNK, TOP_K_CAPACITY};
use crate::text::TOP_K_LOGITS;

/// The most threads in a workgroup that WebGPU promises.
const FULL_WORKGROUP: usize = 256;
/// The most workgroups along a side of the grid.
const GRID_LIMIT: usize = 65535;

/// The rows that a call takes, and the most that there are. That picks its kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tokens {
    /// A batch that GEMVs take. The number is a power of two.
    Few(usize),
    /// As `Few`, for the rows whose logits are wanted. The grid grows if there are more.
    Outputs(usize),
    /// A batch that GEMMs take.
    Many(usize),
}

impl Tokens {
    pub(crate) const ONE: Self = Self::Few(1);

    pub(crate) fn most(self) -> usize {
        let (Self::Few(most) | Self::Outputs(most) | Self::Many(most)) = self;
        most
    }

    pub(crate) fn is_many(self) -> bool {
        matches!(self, Self::Many(_))
    }

    /// One workgroup for every so many of these rows.
    fn height(self, each: usize) -> Height {
        if matches!(self, Self::Outputs(_)) { Height::PerOutputs(each) } else { Height::PerTokens(each) }
    }
}

#[derive(Clone)]
pub(crate) struct Kernels<'a> {
    pub tuning: &'a Tuning,
    pub tokens: Tokens,
    /// Holds the [`BatchRecord`].
    pub batch: Binding,
}

impl Kernels<'_> {
    fn call(&self, kernel: &'static str, threads: usize) -> Call {
        // Capped below any workgroup's size, so that a reduction over a whole workgroup is always a barrier too.
        let width = self.tuning.subgroup_width.min(32);
        let call = Call::new(kernel).number("THREADS", threads).number("LEAST_WIDTH", width);
        // The rows of a long chunk outgrow a uniform. A plan that has no such chunks has no room for them, and one
        // that has shares their kernels with its short chunks.
        let short_bytes = BatchRecord::bytes_for(SHORT_CHUNK);
        let is_long = self.tokens.most() >= SHORT_CHUNK && self.batch.bytes > short_bytes;
        call.flag("EMULATE_SUBNORMALS", self.tuning.emulates_subnormals)
            .flag("LONG_BATCH", is_long)
            .number("MAX_ROWS", if is_long { MAX_CHUNK } else { SHORT_CHUNK })
            .number("MAX_SEGMENTS", MAX_SEGMENTS)
            .number("MAX_TREE_ROWS", MAX_TREE_ROWS)
            .bind("batch", &self.batch.slice(0, if is_long { self.batch.bytes } else { short_bytes }))
    }

    /// Readies a `call` to decode this `format`, given the bytes of workgroup memory that its kernel declares.
    fn decoding(&self, call: Call, format: Format, own_bytes: usize) -> Call {
        call.with_codebook(format.codebook(), own_bytes, self.tuning.workgroup_bytes)
    }

    /// Lists each output's highest logits, as `top_k.wgsl` lays them out.
    pub(crate) fn top_k(&self, logits: &Binding, vocabulary: usize, out: &Binding) -> Call {
        let call = self.call("top_k", FULL_WORKGROUP).number("LEAST", TOP_K_LOGITS).number("CAPACITY", TOP_K_CAPACITY);
        call.bind("logits", logits).bind("out", out).param("vocabulary", vocabulary).grid(1, Height::PerOutputs(1))
    }

    /// Brings all of `from`, in host memory, into VRAM.
    pub(crate) fn copy(&self, from: &Binding, to: &Binding) -> Call {
        let call = self.call("copy", FULL_WORKGROUP).bind("source", from).bind("out", to);
        let call = call.param("chunks", from.bytes / 16).grid(self.tuning.copy_workgroups, Height::Fixed(1));
        Call { weight_bytes: from.bytes, ..call }
    }
}
