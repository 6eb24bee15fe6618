//! How the lanes' shares follow the rows of a pass. The CPU's arithmetic grows with the rows, and the bus's work does not.

use std::ops::Range;

use super::{Lane, Parts, Rates, Share, Tier, Units};

/// Up to so many rows keep the shares of one, and so its bits: the CPU rounds differently from the GPU.
pub(super) const ROWS_WITH_FIXED_SHARES: usize = 4;
/// How much quicker a layer must become for its shares to change.
const LEAST_GAIN: f64 = 1.05;
/// The CPU lane can hand over so many pieces of a layer, each of this part of its share and of at least so many bytes.
const PIECES: usize = 3;
const PIECE_PARTS: usize = 7;
const LEAST_PIECE_BYTES: usize = 8 << 20;

/// Cuts the CPU lane's `units` of `unit_bytes` each, so that it can hand over about as many as it should. The rest come last.
pub(super) fn cut_for_hand_over(units: Range<usize>, unit_bytes: usize) -> Vec<Range<usize>> {
    let length = (units.len() / PIECE_PARTS).max(LEAST_PIECE_BYTES.div_ceil(unit_bytes));
    let pieces = PIECES.min(units.len() / 2 / length);
    let end = |piece: usize| if piece == pieces { units.end } else { units.start + (piece + 1) * length };
    (0..=pieces).map(|piece| units.start + piece * length..end(piece)).collect()
}

#[derive(Clone, Debug)]
pub(crate) struct HandOver {
    pub rates: Rates,
    /// The lanes that the options allow.
    pub lanes: Vec<Lane>,
}

impl HandOver {
    /// A layer's `units` for a pass of so many `rows`. Where arithmetic holds the CPU lane back, it hands whole units
    /// over to the bus.
    pub(crate) fn shared_for_rows(&self, units: &[Units], rows: usize) -> Vec<Units> {
        let (mut best, rates) = (units.to_vec(), &self.rates);
        if rows <= ROWS_WITH_FIXED_SHARES {
            return best;
        }
        let is_held_back =
            |units: &Units| arithmetic_seconds(units, rows, rates) > units.place.bytes as f64 / rates.cpu;
        let mut handed_over = best.clone();
        for (index, own) in units.iter().enumerate() {
            let lane = if own.place.tier == Tier::Pinned { Lane::Direct } else { Lane::Staged };
            if own.by_neuron || !own.uses(Lane::Cpu) || !self.lanes.contains(&lane) || !is_held_back(own) {
                continue;
            }
            handed_over[index].shares = vec![Share { lane, parts: Parts::WHOLE }];
            if layer_seconds(&handed_over, rows, rates) < layer_seconds(&best, rows, rates) {
                best.clone_from(&handed_over);
            }
        }
        if LEAST_GAIN * layer_seconds(&best, rows, rates) < layer_seconds(units, rows, rates) {
            best
        } else {
            units.to_vec()
        }
    }
}

fn arithmetic_seconds(units: &Units, rows: usize, rates: &Rates) -> f64 {
    let weights = (2 + units.up.iter().len()) * units.neurons() * units.gate.columns;
    rates.multiply_adds.map_or(0.0, |products| (rows * weights) as f64 / products.cpu)
}

/// The time of the slower side: the bus, or the threads, which first stage and then compute.
fn layer_seconds(all_units: &[Units], rows: usize, rates: &Rates) -> f64 {
    let (mut bus, mut threads) = (0.0, 0.0);
    for units in all_units {
        let bytes = units.place.bytes as f64;
        if units.uses(Lane::Direct) {
            bus += bytes / rates.direct.map_or(rates.staged, |direct| direct.alone);
        } else if units.uses(Lane::Staged) {
            bus += bytes / rates.staged;
            threads += bytes / rates.staged;
        } else if units.uses(Lane::Cpu) {
            threads += arithmetic_seconds(units, rows, rates).max(bytes / rates.cpu);
        }
    }
    f64::max(bus, threads)
}
