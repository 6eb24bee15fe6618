//! What the runner needs of a device.

use super::batch::{BatchLimits, OutputRow, Outputs, Row, Segment};
use super::capture::Trace;
use super::meter::Meter;
use super::profile::Profile;
use crate::Result;
use crate::cpu::Pool;
use crate::lanes::Store;
use crate::plan::{Choice, Plan};

/// What a pass does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Work {
    Forward,
    /// Gives the logits of some rows of the last forward pass. It has no rows or segments of its own.
    Head,
    /// Gives the logits of rows that the caller has normalised, and put in place of the residual stream.
    HeadOfGiven,
    /// Follows a tentative forward pass, with its rows and segments. Each segment's output is the last row of the path to keep.
    Commit,
}

/// A batch with its inputs made.
pub(super) struct Pass<'a> {
    pub work: Work,
    pub plan: &'a Plan,
    pub pool: &'a Pool,
    pub rows: &'a [Row],
    pub segments: &'a [Segment<'a>],
    pub output_rows: &'a [OutputRow],
    pub is_tentative: bool,
    /// What each layer runs of its neurons, if there are sketches or this is a trial.
    pub choices: &'a [Choice],
    /// `[token][hidden_size]`. It holds the embeddings, and a back end may use it as the residual stream. Where the plan
    /// returns that stream, it is left here.
    pub residual: &'a mut [f32],
    /// `[token][streams_width]`, where several streams are left before they are merged. It is empty unless they are wanted.
    pub streams: &'a mut [f32],
    /// An MTP head's [rows](super::mtp_rows), and otherwise empty.
    pub mtp_input: &'a [f32],
    /// `[token][rotation_pairs]` of cosine and sine.
    pub rotations: &'a [[f32; 2]],
    /// `[token][table_pitch]` of the table of n-grams or of the layers' embeddings, if there is one.
    pub table_rows: &'a [f32],
    pub trace: Option<&'a mut Trace>,
    pub outputs: &'a mut Outputs,
    pub meter: &'a mut Meter,
}

/// It owns the weights and the KV cache's pages.
pub(super) trait Backend: Send {
    fn run(&mut self, pass: Pass) -> Result<()>;

    fn limits(&self) -> BatchLimits;
    /// Replaces the highest logits of an output of the last pass with all of them.
    fn read_logits(&mut self, output: usize, outputs: &mut Outputs) -> Result<()>;

    fn copy_page(&mut self, pool: usize, from: u32, to: u32) -> Result<()>;
    /// Replaces `bytes` with a page's contents in every layer of the pool, in a form that `write_page` takes.
    fn read_page(&mut self, pool: usize, page: u32, bytes: &mut Vec<u8>, threads: &Pool) -> Result<()>;
    fn write_page(&mut self, pool: usize, page: u32, bytes: &[u8], threads: &Pool) -> Result<()>;

    /// Times the passes that follow, which slows them a little, until `take_profile`.
    fn start_profile(&mut self) -> Result<()>;
    fn take_profile(&mut self) -> Profile;

    fn store(&self) -> &Store;
}
