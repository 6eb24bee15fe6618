//! Turns a mask of neurons into a lane's list.

use crate::plan::{Parts, Units};

/// Some `parts` of the list that `compact.wgsl` makes for `units`.
pub(crate) fn pick<'a>(mask: &[u32], units: &Units, parts: Parts, list: &'a mut Vec<u32>) -> &'a [u32] {
    let (first, end) = (units.first_neuron, units.first_neuron + units.neurons());
    let words = (first / 32..end.div_ceil(32)).map(|word| {
        let below = |neuron: usize| ((1u64 << neuron.saturating_sub(32 * word).min(32)) - 1) as u32;
        (word, mask[word] & below(end) & !below(first))
    });
    let wanted = parts.of(words.clone().map(|(_, bits)| bits.count_ones() as usize).sum());
    // The threads wait for this, so the words of the other lanes' parts are only counted.
    let mut skipped = 0;
    list.clear();
    for (word, mut bits) in words {
        if list.is_empty() && skipped + bits.count_ones() as usize <= wanted.start {
            skipped += bits.count_ones() as usize;
            continue;
        }
        while bits != 0 {
            list.push((32 * word + bits.trailing_zeros() as usize - first) as u32);
            bits &= bits - 1;
        }
    }
    &list[wanted.start - skipped..wanted.end - skipped]
}
