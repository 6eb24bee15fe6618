//! What the runner needs of a device.

use super::batch::{BatchLimits, Outputs, Row, Segment};
use super::capture::Trace;
use super::meter::Meter;
use super::profile::Profile;
use crate::Result;
use crate::cpu::Pool;
use crate::gpu::Gpu;
use crate::lanes::Store;
use crate::plan::{Choice, Plan};

/// A batch with its inputs made.
pub(super) struct Pass<'a> {
    pub plan: &'a Plan,
    pub pool: &'a Pool,
    pub rows: &'a [Row],
    pub segments: &'a [Segment<'a>],
    /// What each layer runs of its neurons, if there are sketches or this is a trial.
    pub choices: &'a [Choice],
    /// `[token][hidden_size]`. It holds the embeddings, and a back end may use it as the residual stream.
    pub residual: &'a mut [f32],
    /// `[token][head_size / 2]` of cosine and sine.
    pub rotations: &'a [[f32; 2]],
    /// `[token][pitch]` of the rows of the n-gram table, if there is one.
    pub ngram_rows: &'a [f32],
    pub trace: Option<&'a mut Trace>,
    pub outputs: &'a mut Outputs,
    pub meter: &'a mut Meter,
}

/// It owns the weights, the KV cache's pages and any device.
pub(super) trait Backend: Send {
    fn run(&mut self, pass: Pass) -> Result<()>;

    fn limits(&self) -> BatchLimits;
    /// Replaces the highest logits of a segment of the last pass with all of them.
    fn read_logits(&mut self, segment: usize, outputs: &mut Outputs) -> Result<()>;

    fn copy_page(&mut self, pool: usize, from: u32, to: u32) -> Result<()>;
    /// Replaces `bytes` with a page's contents in every layer of the pool, in a form that `write_page` takes.
    fn read_page(&mut self, pool: usize, page: u32, bytes: &mut Vec<u8>, threads: &Pool) -> Result<()>;
    fn write_page(&mut self, pool: usize, page: u32, bytes: &[u8], threads: &Pool) -> Result<()>;

    /// Times the passes that follow, which slows them a little, until `take_profile`.
    fn start_profile(&mut self) -> Result<()>;
    fn take_profile(&mut self) -> Profile;

    fn store(&self) -> &Store;
    fn gpu(&self) -> Option<&Gpu>;
    /// Frees everything else.
    fn into_gpu(self: Box<Self>) -> Option<Gpu>;
}
