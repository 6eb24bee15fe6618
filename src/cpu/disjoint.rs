//! Parallel writes to separate parts of one slice.
//!
//! Bounds are checked here. That the parts in use at one time do not overlap is the caller's promise.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

/// A mutable slice that threads share.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads get `&mut T` to separate elements, or `&T` to the same ones.
unsafe impl<T: Send + Sync> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// Nothing else may use these elements while the result lives.
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn slice(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} lies within {}", self.len);
        // SAFETY: the range is in bounds, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// Nothing may write these elements while the result lives.
    pub(super) unsafe fn read(&self, range: Range<usize>) -> &[T] {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} lies within {}", self.len);
        // SAFETY: the range is in bounds, and nothing writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// Some `columns` of some `lines`, which start `pitch` apart.
    ///
    /// # Safety
    /// Nothing else may use these elements while the result lives.
    pub(super) unsafe fn tile(&self, lines: Range<usize>, columns: Range<usize>, pitch: usize) -> Tile<'_, T> {
        assert!(!lines.is_empty() && columns.start <= columns.end && columns.end <= pitch, "a tile lies within lines");
        assert!((lines.end - 1) * pitch + columns.end <= self.len, "the output holds every token");
        let start = self.start.wrapping_add(lines.start * pitch + columns.start);
        Tile { start, lines: lines.len(), columns: columns.len(), pitch, borrow: PhantomData }
    }
}

/// A rectangle of a matrix, where a kernel writes a line for each token.
pub(super) struct Tile<'a, T = f32> {
    start: *mut T,
    lines: usize,
    columns: usize,
    pitch: usize,
    borrow: PhantomData<&'a mut [T]>,
}

impl<'a, T> Tile<'a, T> {
    /// The first `columns` of each of the first `lines` of `values`.
    pub(super) fn new(values: &'a mut [T], lines: usize, columns: usize, pitch: usize) -> Self {
        assert!(columns <= pitch && lines * pitch <= values.len(), "a tile lies within its values");
        Self { start: values.as_mut_ptr(), lines, columns, pitch, borrow: PhantomData }
    }

    pub(super) fn single(values: &'a mut [T]) -> Self {
        let columns = values.len();
        Self::new(values, 1, columns, columns)
    }

    pub(super) fn lines(&self) -> usize {
        self.lines
    }

    pub(super) fn columns(&self) -> usize {
        self.columns
    }

    #[inline(always)]
    pub(super) fn line(&mut self, index: usize) -> &mut [T] {
        assert!(index < self.lines);
        // SAFETY: both constructors checked that the tile's lines are in bounds, and they are the tile's alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(index * self.pitch), self.columns) }
    }
}
