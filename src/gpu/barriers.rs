//! Says where wgpu will put a barrier in a compute pass, so that a new pass starts only where one must be avoided.
//!
//! wgpu tracks whole buffers. The barrier for a buffer's first use in a pass goes before the pass. Any later use gets one in the
//! pass, unless it and the use before it both only read. A new pass costs about as much as two short kernels.

use std::collections::HashMap;
use std::hash::Hash;

use super::shader::Access;

/// The buffers that a dispatch binds.
pub(super) type Uses<Buffer = wgpu::Buffer> = Vec<(Buffer, Access)>;

/// Returns how many dispatches go into each compute pass. A group is some dispatches that should run at once, so it starts a new
/// pass if a barrier would otherwise come between them.
pub(super) fn pass_lengths<'a, Buffer: Eq + Hash + 'a>(
    groups: impl Iterator<Item = Vec<&'a Uses<Buffer>>>,
) -> Vec<usize> {
    let mut lengths: Vec<usize> = Vec::new();
    let mut last_uses = HashMap::new();
    for group in groups {
        let barriers: Vec<bool> = group.iter().map(|uses| follows_barrier(uses, &mut last_uses)).collect();
        // A barrier before the group's first dispatch does no harm.
        let has_barrier_inside = barriers[1..].contains(&true);
        if let Some(length) = lengths.last_mut()
            && !has_barrier_inside
        {
            *length += group.len();
        } else {
            lengths.push(group.len());
            last_uses = group.into_iter().flatten().map(|(buffer, access)| (buffer, *access)).collect();
        }
    }
    lengths
}

/// Whether a barrier comes before a dispatch with these `uses`, which then join the pass's `last_uses`.
fn follows_barrier<'a, Buffer: Eq + Hash>(uses: &'a Uses<Buffer>, last_uses: &mut HashMap<&'a Buffer, Access>) -> bool {
    let conflicts = |(buffer, access): &(Buffer, Access)| {
        last_uses.get(buffer).is_some_and(|last| last != access || *access == Access::Write)
    };
    let has_conflict = uses.iter().any(conflicts);
    last_uses.extend(uses.iter().map(|(buffer, access)| (buffer, *access)));
    has_conflict
}

#[test]
fn a_pass_starts_only_where_a_barrier_would_split_a_group() {
    let copy = |from, to| vec![(from, Access::Read), (to, Access::Write)];
    let lengths = |second: Uses<char>| {
        let (before, first, after) = (copy('a', 'b'), copy('b', 'c'), copy('c', 'a'));
        pass_lengths([vec![&before], vec![&first, &second], vec![&after]].into_iter())
    };
    // The group's first dispatch has made `b` readable, and `a` was only read.
    assert_eq!(lengths(copy('b', 'd')), [4]);
    assert_eq!(lengths(copy('a', 'd')), [4]);
    assert_eq!(lengths(copy('b', 'a')), [1, 3]);
}
