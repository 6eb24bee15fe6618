//! One step of the delta rule, on one head's matrix.

use super::vector::{Vector, unrolled};
use super::{DeltaStep, scalar};

/// Each column of the matrix depends on no other, so a vector holds neighbouring columns and no sum crosses its words.
#[inline(always)]
pub(super) unsafe fn delta_rule<V: Vector>(matrix: &mut [f32], step: &DeltaStep, out: &mut [f32]) {
    let size = out.len();
    assert!([step.query.len(), step.key.len(), step.value.len()] == [size; 3] && matrix.len() == size * size);
    let mut first = 0;
    // SAFETY: the caller has the instruction set, and the columns lie within the sizes that were just checked.
    unsafe {
        while first + 4 * V::WORDS <= size {
            columns::<V, 4>(matrix, step, out, first);
            first += 4 * V::WORDS;
        }
        while first + V::WORDS <= size {
            columns::<V, 1>(matrix, step, out, first);
            first += V::WORDS;
        }
    }
    scalar::delta_columns(matrix, step, out, first..size);
}

/// Runs so many `VECTORS` of columns from the `first` on, which must lie within the matrix.
#[inline(always)]
unsafe fn columns<V: Vector, const VECTORS: usize>(
    matrix: &mut [f32],
    step: &DeltaStep,
    out: &mut [f32],
    first: usize,
) {
    let (size, start) = (out.len(), matrix[first..].as_mut_ptr());
    // SAFETY: the caller has the instruction set, and each row has these columns.
    unsafe {
        let (decay, mut recalled) = (V::splat(step.decay), [V::splat(0.0); VECTORS]);
        for (row, &key) in step.key.iter().enumerate() {
            unrolled!(index < VECTORS => {
                let held = V::load_f32(start.add(row * size + index * V::WORDS).cast());
                recalled[index] = V::mul_add(held, V::splat(key), recalled[index]);
            });
        }
        let (mut updates, mut sums) = (recalled, [V::splat(0.0); VECTORS]);
        unrolled!(index < VECTORS => {
            let value = V::load_f32(step.value.as_ptr().add(first + index * V::WORDS).cast());
            updates[index] = V::mul(V::splat(step.beta), V::sub(value, V::mul(decay, recalled[index])));
        });
        for (row, (&key, &query)) in step.key.iter().zip(step.query).enumerate() {
            unrolled!(index < VECTORS => {
                let place = start.add(row * size + index * V::WORDS);
                let updated = V::mul_add(V::splat(key), updates[index], V::mul(decay, V::load_f32(place.cast())));
                V::store(place, updated);
                sums[index] = V::mul_add(updated, V::splat(query), sums[index]);
            });
        }
        unrolled!(index < VECTORS => V::store(out.as_mut_ptr().add(first + index * V::WORDS), sums[index]));
    }
}
