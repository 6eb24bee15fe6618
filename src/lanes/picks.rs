//! Turns a mask of neurons into a lane's list.

use crate::plan::{Parts, Units};

/// Some `parts` of the list that `compact.wgsl` makes for `units`.
pub(crate) fn pick<'a>(mask: &[u32], units: &Units, parts: Parts, list: &'a mut Vec<u32>) -> &'a [u32] {
    let (first, end) = (units.first_neuron, units.first_neuron + units.neurons());
    let selected_before = |neuron: usize| {
        let whole: u32 = mask[first / 32..neuron / 32].iter().map(|word| word.count_ones()).sum();
        let in_last = mask.get(neuron / 32).map_or(0, |word| word & ((1 << (neuron % 32)) - 1));
        (whole + in_last.count_ones()) as usize
    };
    // The first word may also hold neurons of the units before these.
    let others = selected_before(first);
    let wanted = parts.of(selected_before(end) - others);
    // The threads wait for this, so the words of the other lanes' parts are only counted.
    let mut to_skip = others + wanted.start;
    list.clear();
    for (word, &bits) in mask.iter().enumerate().skip(first / 32) {
        if list.len() == wanted.len() {
            break;
        }
        if to_skip > 0 && to_skip >= bits.count_ones() as usize {
            to_skip -= bits.count_ones() as usize;
            continue;
        }
        let mut bits = bits;
        for _ in 0..std::mem::take(&mut to_skip) {
            bits &= bits - 1;
        }
        while bits != 0 && list.len() < wanted.len() {
            list.push((32 * word + bits.trailing_zeros() as usize - first) as u32);
            bits &= bits - 1;
        }
    }
    list
}
