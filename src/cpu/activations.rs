//! The input of a matrix: floats for float weights, and 8-bit groups for quantised ones.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::kernels::Kernels;
use super::memory::Aligned;
use super::norms::normalise;
use crate::format::block::GROUP;
use crate::model::NormSpec;

/// Columns in a [`Quad`].
pub(super) const QUAD: usize = 4 * GROUP;

/// Up to so many tokens, a product streams its weights as it does for one.
pub(super) const FEW_TOKENS: usize = 8;

/// Four groups of 8-bit activations, laid out like unpacked nibbles: 16 bytes of each field to a group.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Quad {
    /// Quants 0 to 15, from -127 to 127.
    pub low: [[i8; 16]; 4],
    /// Quants 16 to 31.
    pub high: [[i8; 16]; 4],
    /// The group's scale, four times over.
    pub scales: [[f32; 4]; 4],
    /// Sum `k` is of quants `4 k` to `4 k + 3` of both halves.
    pub sums: [[i32; 4]; 4],
}

/// Both forms of some tokens. Each token is padded with zeros to whole quads.
#[derive(Clone, Copy)]
pub(super) struct ActivationsView<'a> {
    pub floats: &'a [f32],
    pub quads: &'a [Quad],
    pub count: usize,
    pub columns: usize,
    /// Columns from one token to the next; a multiple of [`QUAD`].
    pub pitch: usize,
}

impl<'a> ActivationsView<'a> {
    #[inline]
    pub(super) fn floats(&self, token: usize) -> &'a [f32] {
        &self.floats[token * self.pitch..][..self.columns.next_multiple_of(QUAD)]
    }

    #[inline]
    pub(super) fn quads(&self, token: usize) -> &'a [Quad] {
        &self.quads[token * self.pitch / QUAD..][..self.columns.div_ceil(QUAD)]
    }

    /// `columns` must start on a quad, and be followed by zeros to the end of one.
    pub(super) fn slice(&self, tokens: Range<usize>, columns: Range<usize>) -> Self {
        let start = tokens.start * self.pitch + columns.start;
        let (floats, quads) = (&self.floats[start..], &self.quads[start / QUAD..]);
        Self { floats, quads, count: tokens.len(), columns: columns.len(), pitch: self.pitch }
    }
}

/// One or more tokens, ready to be multiplied.
pub(crate) struct Activations {
    floats: Aligned<f32>,
    quads: Aligned<Quad>,
    tokens: usize,
    columns: usize,
}

impl Activations {
    pub(crate) fn new(max_tokens: usize, max_columns: usize) -> Self {
        let quads = max_tokens * max_columns.div_ceil(QUAD);
        Self { floats: Aligned::new(quads * QUAD), quads: Aligned::new(quads), tokens: 0, columns: 0 }
    }

    /// Takes `columns` values of each token. Tokens start `pitch` apart, and the last may lack its padding.
    pub(crate) fn set(&mut self, values: &[f32], columns: usize, pitch: usize) {
        self.fill(values, columns, pitch, |token, out| out.copy_from_slice(token));
    }

    /// Takes the norm of `values`, which are `[token][width]`.
    pub(crate) fn set_normalised(&mut self, values: &[f32], width: usize, weights: &[f32], norm: NormSpec) {
        self.fill(values, width, width, |token, out| {
            out.copy_from_slice(token);
            normalise(out, norm.kind, weights, norm.epsilon);
        });
    }

    /// Takes these `tokens` of `other`.
    pub(crate) fn copy_tokens(&mut self, other: &Self, tokens: impl Iterator<Item = usize>) {
        (self.tokens, self.columns) = (0, other.columns);
        let other = other.view();
        for token in tokens {
            let start = self.tokens * other.pitch;
            self.floats[start..][..other.pitch].copy_from_slice(other.floats(token));
            self.quads[start / QUAD..][..other.pitch / QUAD].copy_from_slice(other.quads(token));
            self.tokens += 1;
        }
    }

    /// These `tokens` of `other`. They are copied here, unless they are all that it has.
    pub(crate) fn of_tokens<'a>(&'a mut self, other: &'a Self, tokens: Range<usize>) -> &'a Self {
        if tokens.len() == other.tokens {
            return other;
        }
        self.copy_tokens(other, tokens);
        self
    }

    pub(crate) fn tokens(&self) -> usize {
        self.tokens
    }

    pub(crate) fn floats(&self, token: usize) -> &[f32] {
        &self.view().floats(token)[..self.columns]
    }

    pub(super) fn view(&self) -> ActivationsView<'_> {
        let pitch = self.columns.next_multiple_of(QUAD);
        ActivationsView { floats: &self.floats, quads: &self.quads, count: self.tokens, columns: self.columns, pitch }
    }

    fn fill(&mut self, values: &[f32], columns: usize, pitch: usize, write: impl Fn(&[f32], &mut [f32])) {
        (self.tokens, self.columns) = (values.len().div_ceil(pitch), columns);
        let padded = columns.next_multiple_of(QUAD);
        assert!(self.tokens * padded <= self.floats.len(), "the activations have room for every token");
        let outputs = self.floats.chunks_exact_mut(padded).zip(self.quads.chunks_exact_mut(padded / QUAD));
        for (token, (floats, quads)) in values.chunks(pitch).zip(outputs) {
            write(&token[..columns], &mut floats[..columns]);
            floats[columns..].fill(0.0);
            (Kernels::best().quantise)(floats, quads);
        }
    }
}
