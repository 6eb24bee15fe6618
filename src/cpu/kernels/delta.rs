//! The delta rule over a chunk of tokens, on one head's matrix.
//!
//! A strip of columns stays in the first-level cache for the whole chunk, and one sweep over it both updates it for a
//! token and recalls the next token's key. Each token has the bits that it would have in a chunk of its own.

use super::vector::{Vector, unrolled};
use super::{DeltaStep, scalar};

/// Each column of the matrix depends on no other, so a vector holds neighbouring columns and no sum crosses its words.
#[inline(always)]
pub(super) unsafe fn delta_rule<V: Vector>(matrix: &mut [f32], steps: &[DeltaStep], out: &mut [f32]) {
    let size = out.len() / steps.len();
    assert!(steps.iter().all(|step| [step.query.len(), step.key.len(), step.value.len()] == [size; 3]));
    assert!(matrix.len() == size * size);
    let mut first = 0;
    // SAFETY: the caller has the instruction set, and the columns lie within the sizes that were just checked.
    unsafe {
        while first + 4 * V::WORDS <= size {
            columns::<V, 4>(matrix, steps, out, first);
            first += 4 * V::WORDS;
        }
        while first + V::WORDS <= size {
            columns::<V, 1>(matrix, steps, out, first);
            first += V::WORDS;
        }
    }
    scalar::delta_columns(matrix, steps, out, first..size);
}

/// Runs so many `VECTORS` of columns from the `first` on, which must lie within the matrix.
#[inline(always)]
unsafe fn columns<V: Vector, const VECTORS: usize>(
    matrix: &mut [f32],
    steps: &[DeltaStep],
    out: &mut [f32],
    first: usize,
) {
    let (size, start) = (steps[0].key.len(), matrix[first..].as_mut_ptr());
    // SAFETY: the caller has the instruction set, and each row, value and output has these columns.
    unsafe {
        let mut recalled = [V::splat(0.0); VECTORS];
        for (row, &key) in steps[0].key.iter().enumerate() {
            unrolled!(index < VECTORS => {
                let held = V::load_f32(start.add(row * size + index * V::WORDS).cast());
                recalled[index] = V::mul_add(held, V::splat(key), recalled[index]);
            });
        }
        for (token, (step, out)) in steps.iter().zip(out.chunks_exact_mut(size)).enumerate() {
            let (decay, mut updates, mut sums) = (V::splat(step.decay), recalled, [V::splat(0.0); VECTORS]);
            unrolled!(index < VECTORS => {
                let value = V::load_f32(step.value.as_ptr().add(first + index * V::WORDS).cast());
                updates[index] = V::mul(V::splat(step.beta), V::sub(value, V::mul(decay, recalled[index])));
            });
            recalled = [V::splat(0.0); VECTORS];
            let next_keys = steps.get(token + 1).unwrap_or(step).key;
            for (row, ((&key, &query), &next_key)) in step.key.iter().zip(step.query).zip(next_keys).enumerate() {
                unrolled!(index < VECTORS => {
                    let place = start.add(row * size + index * V::WORDS);
                    let updated = V::mul_add(V::splat(key), updates[index], V::mul(decay, V::load_f32(place.cast())));
                    V::store(place, updated);
                    sums[index] = V::mul_add(updated, V::splat(query), sums[index]);
                    recalled[index] = V::mul_add(updated, V::splat(next_key), recalled[index]);
                });
            }
            unrolled!(index < VECTORS => V::store(out.as_mut_ptr().add(first + index * V::WORDS), sums[index]));
        }
    }
}
