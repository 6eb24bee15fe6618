//! Seeded damage to files, for the tests of every reader.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

/// `count` copies of `sound`, each cut short or changed in a few of its first `header_bytes`.
pub(crate) fn mutants(sound: &[u8], header_bytes: usize, count: u64) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(move |seed| {
        let mut rng = Pcg64::seed_from_u64(seed);
        let mut bytes = sound.to_vec();
        for _ in 0..rng.random_range(1..=2) {
            let at = rng.random_range(0..header_bytes);
            match rng.random_range(0..6) {
                0 => bytes[at] ^= 1 << rng.random_range(0..8),
                1 => bytes[at] = rng.random(),
                // Keeps JSON well-formed more often than a random byte does.
                2 => bytes[at] = rng.random_range(b'0'..=b'9'),
                3 => bytes[at..].iter_mut().take(rng.random_range(1..=8)).for_each(|byte| *byte = 0xff),
                4 => bytes[at..].iter_mut().take(rng.random_range(1..=8)).for_each(|byte| *byte = 0),
                _ => bytes[at] = bytes[at].wrapping_add(1),
            }
        }
        if rng.random_ratio(1, 16) {
            bytes.truncate(rng.random_range(0..sound.len()));
        }
        bytes
    })
}
