//! What a plan tells an application.

use crate::plan::Summary;

/// What goes where. [`ModelBuilder::plan`](crate::ModelBuilder::plan) makes one without loading any weights.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The name of the GPU, or of the CPU back end.
    pub device: String,
    /// Bytes in VRAM: weights, the cache and working buffers.
    pub vram_bytes: u64,
    /// Bytes in RAM.
    pub host_bytes: u64,
    /// Bytes that are read from disk as they are needed.
    pub disk_bytes: u64,
    /// The share of feed-forward bytes that are hot, from 0 to 1.
    pub hot_ratio: f64,
    /// What picks the neurons to run, such as `"all"`, `"classifier"` or `"sketch"`.
    pub selector: &'static str,
    /// The routes that cold weights take, such as `"staged"`, `"direct"` and `"cpu"`.
    pub lanes: Vec<&'static str>,
    /// The tokens that a prompt and its reply may have together.
    pub context: usize,
    /// An estimate for decoding with no guessing ahead, if the machine has been measured.
    pub expected_tokens_per_second: Option<f64>,
    /// What guesses ahead: `"lookup"`, `"mtp"`, or the name of a draft model.
    pub draft: Vec<String>,
    /// The bytes that a draft model or an MTP head takes. They are part of `vram_bytes`, or with no GPU of `host_bytes`.
    pub draft_bytes: u64,
    /// An estimate for decoding, if that drafter's first choice is right seven times in ten.
    pub expected_tokens_per_second_with_draft: Option<f64>,
    /// What the user should be told, a sentence each.
    pub notes: Vec<String>,
}

impl Plan {
    pub(super) fn new(summary: &Summary) -> Self {
        Self {
            device: summary.device.clone(),
            vram_bytes: summary.vram_bytes,
            host_bytes: summary.host_bytes,
            disk_bytes: summary.disk_bytes,
            hot_ratio: summary.hot_ratio,
            selector: summary.selector,
            lanes: summary.lanes.iter().map(|lane| lane.name()).collect(),
            context: summary.context,
            expected_tokens_per_second: summary.expected_tokens_per_second,
            draft: summary.draft.clone(),
            draft_bytes: summary.draft_bytes,
            expected_tokens_per_second_with_draft: summary.expected_tokens_per_second_with_draft,
            notes: summary.notes.clone(),
        }
    }
}
