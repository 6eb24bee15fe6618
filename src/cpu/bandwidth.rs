//! The speed of memory: the ceiling for decoding.

use std::hint::black_box;
use std::time::Instant;

use super::Pool;
use super::kernels::Kernels;

/// Bytes a second at which all threads together read `bytes`, in the best of three passes.
/// The bytes must have been written, and be far more than the caches hold.
pub(crate) fn read_bandwidth(pool: &Pool, bytes: &[u8]) -> f64 {
    let checksum = Kernels::best().checksum;
    let pass = |_| {
        let start = Instant::now();
        pool.for_each_chunk(bytes.len(), 1 << 20, |range| {
            black_box(checksum(&bytes[range]));
        });
        bytes.len() as f64 / start.elapsed().as_secs_f64().max(1e-9)
    };
    (0..3).map(pass).fold(0.0, f64::max)
}
