//! Turns a mask of neurons into a lane's list.

use crate::plan::{Parts, Units};

/// Some `parts` of the list that `compact.wgsl` makes for `units`.
pub(crate) fn pick<'a>(mask: &[u32], units: &Units, parts: Parts, list: &'a mut Vec<u32>) -> &'a [u32] {
    let (first, end) = (units.first_neuron, units.first_neuron + units.neurons());
    // Counts the selected neurons from the start of the units' first word up to `neuron`.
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
        while to_skip > 0 {
            bits &= bits - 1;
            to_skip -= 1;
        }
        while bits != 0 && list.len() < wanted.len() {
            list.push((32 * word + bits.trailing_zeros() as usize - first) as u32);
            bits &= bits - 1;
        }
    }
    list
}

#[test]
fn a_lane_gets_its_parts_of_the_list_wherever_the_units_start_and_end() {
    use crate::plan::{Place, RowLayout, Tier};

    let mask = [0x8000_0001, 0, u32::MAX, 0x1234_5678, 0, 0xf000_000f];
    let edges = [0, 1, 31, 32, 40, 64, 65, 96, 127, 170, 192];
    let all_parts = [Parts::WHOLE, Parts { begin: 0, end: 1000, lead: 3 }, Parts { begin: 1000, end: 4096, lead: 3 }];
    for (index, &first_neuron) in edges.iter().enumerate() {
        for &end in &edges[index + 1..] {
            let format = crate::format::block::Format::F32;
            let rows = RowLayout { format, rows: end - first_neuron, columns: 32, start: 0, stride: 128 };
            let units = Units {
                place: Place { tier: Tier::Host, slab: 0, offset: 0, bytes: 0 },
                first_neuron,
                gate: rows,
                gate_bias: None,
                hot_gates: None,
                up: None,
                down: rows,
                activation: crate::model::Activation::Relu,
                by_neuron: true,
                shares: Vec::new(),
            };
            let is_selected = |neuron: &usize| mask[neuron / 32] >> (neuron % 32) & 1 == 1;
            let whole: Vec<_> = (first_neuron..end).filter(is_selected).map(|it| (it - first_neuron) as u32).collect();
            for parts in all_parts {
                assert_eq!(pick(&mask, &units, parts, &mut vec![7]), &whole[parts.of(whole.len())]);
            }
        }
    }
}
