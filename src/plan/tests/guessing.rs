//! How many guesses are worth a pass.

use super::*;

/// A desktop, slowed down by as much as these models are small.
fn slow_desktop() -> Machine {
    let mut machine = machine(0.018, 0.055, Some([0.025, 0.021, 0.049]));
    let rates = machine.rates.as_mut().unwrap();
    (rates.vram, rates.multiply_adds) = (0.9 * GB, Some(MultiplyAdds { gpu: 12.0 * GB, cpu: 0.1 * GB }));
    machine
}

#[test]
fn a_tree_is_wide_behind_the_bus_narrow_in_vram_and_for_experts_and_absent_where_it_loses() {
    let machine = slow_desktop();
    // The same weights, read thirty times as fast, stand for a small drafter.
    let mut quick = slow_desktop();
    quick.rates.as_mut().unwrap().vram *= 30.0;
    let drafter = plan(&open(RandomModel::default()), &quick, &Options::default()).unwrap().costs;
    let rows = |weights: &Weights, hot_ratio, hit_rate, replies| {
        let costs = plan(weights, &machine, &at_ratio(hot_ratio)).unwrap().costs;
        best_size([&costs, &drafter], hit_rate, (replies, 0), MAX_TREE_ROWS).rows
    };
    let (dense, mixture) = (open(RandomModel::default()), open(RandomModel::moe()));
    assert_eq!(rows(&dense, 0.3, 0.8, 1), MAX_TREE_ROWS);
    assert_eq!(rows(&dense, 0.3, 0.8, 4), MAX_TREE_ROWS / 4);
    let (in_vram, with_experts) = (rows(&dense, 1.0, 0.8, 1), rows(&mixture, 0.3, 0.8, 1));
    assert!((2..=8).contains(&in_vram) && with_experts <= 4, "{in_vram} and {with_experts} rows");
    assert_eq!([0.3, 1.0].map(|hot_ratio| rows(&dense, hot_ratio, 0.01, 1)), [1, 1]);
}
