//! Reading the fields of a row, and cutting it into planes.

/// Cuts a plane of `N` bytes for each of `blocks` off the front of `planes`.
pub(super) fn next_plane<'a, const N: usize>(planes: &mut &'a mut [u8], blocks: usize) -> &'a mut [[u8; N]] {
    planes.split_off_mut(..N * blocks).expect("planes are as long as their blocks").as_chunks_mut().0
}

/// Four bytes at once, so that bits move for four weights in one step.
pub(super) fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

pub(super) fn bytes_at<const N: usize>(row: &[u8], offset: usize) -> [u8; N] {
    *row[offset..].first_chunk().expect("the row holds all its planes")
}
