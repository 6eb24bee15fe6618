//! Orders a layer's neurons by heat, in clusters that fire together.
//!
//! A token's neurons of one cluster take one read from disk, so the aim is that it touch few clusters.

use std::cmp::Reverse;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;
use serde::Serialize;

use super::firings::{Firings, WORD};
use crate::format::prepared::CLUSTER_NEURONS;

/// A cluster's neurons come from a band of this many of like heat. The work grows with it.
const BAND: usize = 1024;
/// The most words of firings, over all neurons, that clusters are fitted to.
const MOST_WORDS: usize = 1 << 22;

/// The share of clusters that a token touches, over tokens that the order was not fitted to.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Touched {
    pub clustered: f64,
    /// If neurons were ordered by heat alone.
    pub by_heat: f64,
}

/// Returns the neurons in their new order. `counts` are those of `firings`.
pub(super) fn order(firings: &Firings, counts: &[u32]) -> (Vec<u32>, Touched) {
    let (fitted, tested) = firings.words.split_at(firings.words.len() - firings.words.len().div_ceil(8));
    let tested_tokens = firings.tokens - fitted.len() * WORD;
    let fitted_counts = Firings::count(fitted, counts.len());
    let mut by_heat: Vec<u32> = (0..counts.len() as u32).collect();
    by_heat.sort_by_key(|&neuron| Reverse(fitted_counts[neuron as usize]));

    let sample: Vec<_> = fitted.iter().step_by((fitted.len() * counts.len()).div_ceil(MOST_WORDS).max(1)).collect();
    let bands = by_heat.par_chunks(BAND).flat_map_iter(|band| cluster(band, &sample));
    let mut clusters: Vec<Vec<u32>> = bands.collect();
    clusters.iter_mut().for_each(|cluster| cluster.sort_by_key(|&neuron| Reverse(counts[neuron as usize])));
    clusters
        .sort_by_cached_key(|cluster| Reverse(cluster.iter().map(|&it| u64::from(counts[it as usize])).sum::<u64>()));
    let order = clusters.concat();

    let touched = |order: &[u32]| {
        let union =
            |words: &[u64], cluster: &[u32]| cluster.iter().fold(0, |all, &neuron| all | words[neuron as usize]);
        let unions = tested.iter().flat_map(|words| order.chunks(CLUSTER_NEURONS).map(move |it| union(words, it)));
        unions.map(|union| f64::from(union.count_ones())).sum::<f64>() / (tested_tokens * clusters.len()) as f64
    };
    let touched = Touched { clustered: touched(&order), by_heat: touched(&by_heat) };
    (order, touched)
}

/// Grows each cluster from the coldest neuron left, by the neuron that makes it fire for the fewest more tokens.
fn cluster(band: &[u32], sample: &[&Vec<u64>]) -> Vec<Vec<u32>> {
    let row = |neuron: u32| sample.iter().map(|words| words[neuron as usize]).collect();
    let mut left: Vec<(u32, Vec<u64>)> = band.iter().rev().map(|&neuron| (neuron, row(neuron))).collect();
    let mut clusters = Vec::new();
    while !left.is_empty() {
        let (mut cluster, mut silent) = (Vec::new(), vec![u64::MAX; sample.len()]);
        for _ in 0..CLUSTER_NEURONS.min(left.len()) {
            let best = Arch::new().dispatch(Nearest { candidates: &left, silent: &silent });
            let (neuron, words) = left.remove(best);
            silent.iter_mut().zip(words).for_each(|(silent, word)| *silent &= !word);
            cluster.push(neuron);
        }
        clusters.push(cluster);
    }
    clusters
}

/// Finds the first candidate that fires for the fewest of the `silent` tokens.
struct Nearest<'a> {
    candidates: &'a [(u32, Vec<u64>)],
    silent: &'a [u64],
}

impl WithSimd for Nearest<'_> {
    type Output = usize;

    /// Plain loops, which are compiled for each instruction set: not all can count bits in one step.
    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> usize {
        let (mut best, mut fewest) = (0, u64::MAX);
        for (index, (_, words)) in self.candidates.iter().enumerate() {
            let mut added = 0u64;
            for (word, silent) in words.iter().zip(self.silent) {
                added = added.wrapping_add((word & silent).count_ones().into());
            }
            if added < fewest {
                (best, fewest) = (index, added);
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_pcg::Pcg64;

    use super::*;

    #[test]
    fn neurons_that_fire_together_share_a_cluster_and_the_hottest_come_first() {
        const GROUPS: usize = 8;
        let mut rng = Pcg64::seed_from_u64(1);
        let mut word = || {
            let active: [u64; GROUPS] = std::array::from_fn(|_| rng.random::<u64>() & rng.random::<u64>());
            (0..GROUPS * CLUSTER_NEURONS).map(|neuron| active[neuron % GROUPS] & rng.random::<u64>()).collect()
        };
        let firings = Firings { words: (0..16).map(|_| word()).collect(), tokens: 16 * WORD };
        let counts = firings.counts();
        let (order, touched) = order(&firings, &counts);

        let mut sorted = order.clone();
        sorted.sort();
        assert!(sorted.into_iter().eq(0..counts.len() as u32));
        let clusters = || order.chunks(CLUSTER_NEURONS);
        assert!(clusters().all(|cluster| cluster.iter().all(|it| it % GROUPS as u32 == cluster[0] % GROUPS as u32)));
        assert!(clusters().map(|cluster| cluster.iter().map(|&it| counts[it as usize]).sum::<u32>()).rev().is_sorted());
        assert!((touched.clustered - 0.25).abs() < 0.05 && touched.by_heat > 0.5, "{touched:?}");
    }
}
