//! How the grids and the copies of recorded commands follow the size of a batch.

use arrayvec::ArrayVec;

use crate::plan::MAX_SEGMENTS;

/// All that commands must know of a batch when they are encoded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    /// The rows of each segment.
    pub segments: ArrayVec<usize, MAX_SEGMENTS>,
    /// The rows whose logits are wanted.
    pub outputs: usize,
    /// How many of the first outputs have all their logits read back.
    pub whole_logits: usize,
}

impl Extent {
    /// One segment of so many `tokens`.
    pub(crate) fn of(tokens: usize) -> Self {
        Self { segments: ArrayVec::from_iter([tokens]), outputs: 1, whole_logits: 0 }
    }

    pub(crate) fn tokens(&self) -> usize {
        self.segments.iter().sum()
    }
}

/// The workgroups along the grid's y.
#[derive(Clone, Copy)]
pub(super) enum Height {
    Fixed(usize),
    /// One workgroup for every so many tokens of the batch.
    PerTokens(usize),
    /// One workgroup for every so many tokens of each segment.
    PerTile(usize),
    PerSegments(usize),
    PerOutputs(usize),
}

impl Height {
    /// A `PerTokens` with so many times fewer workgroups.
    pub(super) fn divided(self, times: usize) -> Self {
        if let Self::PerTokens(each) = self { Self::PerTokens(each * times.max(1)) } else { self }
    }

    pub(super) fn of(self, extent: &Extent) -> usize {
        match self {
            Self::Fixed(height) => height,
            Self::PerTokens(each) => extent.tokens().div_ceil(each),
            Self::PerTile(each) => extent.segments.iter().map(|rows| rows.div_ceil(each)).sum(),
            Self::PerSegments(each) => extent.segments.len().div_ceil(each),
            Self::PerOutputs(each) => extent.outputs.div_ceil(each),
        }
    }
}

/// How many bytes a copy moves.
#[derive(Clone, Copy)]
pub(crate) enum Amount {
    /// All of its source.
    Whole,
    PerToken(usize),
    PerSegment(usize),
    PerOutput(usize),
    /// So many for each output whose logits are all read back.
    PerWholeLogits(usize),
}

impl Amount {
    pub(super) fn of(self, extent: &Extent, whole: usize) -> usize {
        match self {
            Self::Whole => whole,
            Self::PerToken(bytes) => bytes * extent.tokens(),
            Self::PerSegment(bytes) => bytes * extent.segments.len(),
            Self::PerOutput(bytes) => bytes * extent.outputs,
            Self::PerWholeLogits(bytes) => bytes * extent.whole_logits,
        }
    }
}
