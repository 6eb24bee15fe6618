//! Hands places of the store to the CPU's kernels, without allocating.

use super::Store;
use crate::cpu::{Activations, FeedForward, Pool};
use crate::plan::Units;

/// Runs units whose `down` is by output, adding to `out`. `meanwhile` may be called more than once.
pub(crate) fn run_whole_units<'a>(
    (pool, feed_forward): (&Pool, &mut FeedForward),
    store: &'a Store,
    units: impl Iterator<Item = &'a Units>,
    input: &Activations,
    out: &mut [f32],
    meanwhile: &mut dyn FnMut(),
) {
    in_batches(units.map(|it| store.units(it)), |runs| feed_forward.runs(pool, runs, input, out, meanwhile));
}

/// Gives `items` to `take` a few at a time, from the stack.
pub(crate) fn in_batches<T: Copy>(mut items: impl Iterator<Item = T>, mut take: impl FnMut(&[T])) {
    while let Some(first) = items.next() {
        let mut batch = [first; 8];
        let more = batch[1..].iter_mut().zip(&mut items).map(|(place, item)| *place = item).count();
        take(&batch[..=more]);
    }
}
