//! GEMV over scattered rows. The hardware cannot guess which come next, so each batch prefetches the next.

use std::ops::Range;

use super::activations::ActivationsView;
use super::disjoint::Tile;
use super::kernels::Kernels;
use super::prefetch::Upcoming;
use super::stages::{Stage, Task, piece};
use super::{Activations, Disjoint, Pool, Rows, Write};

/// Rows in a batch: few, so that threads finish together.
pub(crate) const BATCH: usize = 8;

/// Writes the product of `input`, which is one token, with each `picked` row to `out`.
#[allow(unsafe_code)]
pub(crate) fn multiply_listed(pool: &Pool, rows: Rows<'_>, picked: &[u32], input: &Activations, out: &mut [f32]) {
    assert_eq!(input.tokens(), 1, "a list of rows belongs to one token");
    let (input, out, stage) = (input.view(), Disjoint::new(out), Stage::new(picked.len().div_ceil(BATCH)));
    pool.run_stages(&[stage], &|task| {
        let [batch, next] = batches(picked, task, stage.share(task.owner, pool.threads()));
        // SAFETY: batches do not overlap, and each is run once.
        let out = unsafe { out.slice(piece(task.item, BATCH, picked.len())) };
        multiply_batch(rows, [batch, next], task.follows && !task.stolen, input, out);
    });
}

/// A task's batch, and those that its thread will probably run next. If they are stolen, a little work is lost.
pub(super) fn batches<const COUNT: usize>(picked: &[u32], task: Task, share: Range<usize>) -> [&[u32]; COUNT] {
    let end = if task.stolen { task.item + 1 } else { share.end };
    std::array::from_fn(|ahead| match task.item + ahead {
        index if index < end => &picked[piece(index, BATCH, picked.len())],
        _ => &[],
    })
}

/// Multiplies the rows of `batch`, which may have been `prefetched`, and prefetches those of `next`.
pub(super) fn multiply_batch(
    rows: Rows<'_>,
    [batch, next]: [&[u32]; 2],
    prefetched: bool,
    input: ActivationsView<'_>,
    out: &mut [f32],
) {
    let upcoming = &mut Upcoming::default();
    if !prefetched {
        upcoming.push_picked(rows, batch);
        upcoming.flush();
    }
    upcoming.push_picked(rows, next);
    (Kernels::best().dots)(rows.pick(batch), input, &mut Tile::single(out), Write::Store, upcoming);
    upcoming.flush();
}
