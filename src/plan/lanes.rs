//! Which lanes run the cold units, and in what shares.

use std::ops::Range;

use super::{Lane, Rates};

/// Shares of a list are counted in this many parts, so that the CPU and the GPU cut it alike.
pub(crate) const WHOLE_SHARE: usize = 4096;

/// How much faster two lanes must be than one. Beside the direct lane, the CPU's costs a wait in every layer.
const GAIN_OVER_DIRECT: f64 = 1.1;
const GAIN_OVER_HOST: f64 = 1.05;

/// The time that the host's lanes lose in a layer, in round trips, where it has not been measured. One is to start and to hand in
/// their sum. The rest is to prepare the input, to fill the threads' pipelines and to add up their sums.
pub(super) const LOST_TRIPS: f64 = 2.0;

impl Rates {
    /// The seconds that the host's lanes lose in a layer, beside the direct lane.
    pub(super) fn host_delay(&self) -> f64 {
        self.direct.and_then(|direct| direct.cpu_delay).unwrap_or(LOST_TRIPS * self.round_trip)
    }
}

/// A lane's part of some units.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub lane: Lane,
    pub parts: Parts,
}

/// Some of a list, whatever its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Parts {
    /// Where they begin and end, out of [`WHOLE_SHARE`].
    pub begin: usize,
    pub end: usize,
    /// Entries that the first lane gets before the rest are shared, up to half of the list. It is the direct
    /// lane, which works on while the others' input and sum travel.
    pub lead: usize,
}

impl Parts {
    pub(crate) const WHOLE: Self = Self { begin: 0, end: WHOLE_SHARE, lead: 0 };

    pub(crate) fn of(self, length: usize) -> Range<usize> {
        let lead = self.lead.min(length / 2);
        let cut = |part| if part == 0 { 0 } else { lead + (length - lead) * part / WHOLE_SHARE };
        cut(self.begin)..cut(self.end)
    }
}

/// The bytes a second that each lane adds while all of them run; 0 for a lane that is left out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct LaneMix {
    pub staged: f64,
    pub direct: f64,
    pub cpu: f64,
    /// What the direct lane reads in a layer while the host's lanes cannot work.
    pub lead_bytes: f64,
    /// Whether cold weights are pinned. Prompts gain from that even when decoding has no direct lane.
    pub pins: bool,
}

impl LaneMix {
    /// The quickest mix, or the one that is `asked` for. Staging stands in for a direct lane that does not work.
    pub(super) fn choose(rates: &Rates, gate_first: bool, asked: Option<&[Lane]>) -> Self {
        let pins = rates.direct.is_some_and(|direct| direct.alone > rates.staged);
        // The gates are then about half of the bytes, and the staged lane's threads read them where they lie.
        let staged = if gate_first { 2.0 / (rates.staged.recip() + rates.cpu.recip()) } else { rates.staged };
        let rates = &Rates { staged, ..*rates };
        if let Some(lanes) = asked {
            return Self::of(rates, lanes);
        }
        let alone = Lane::ALL.map(|lane| Self::of(rates, &[lane]));
        let best = alone.into_iter().max_by(|a, b| a.total().total_cmp(&b.total())).unwrap_or_default();
        let both = Self::of(rates, &[Lane::Direct, Lane::Cpu]);
        let gain = if best.direct > 0.0 { GAIN_OVER_DIRECT } else { GAIN_OVER_HOST };
        let mix = if both.total() > gain * best.total() { both } else { best };
        Self { pins: pins || mix.pins, ..mix }
    }

    /// As `choose`, for layers that each miss some of their `top_k` experts of `bytes`. The CPU lane never runs alone,
    /// since the cache follows the text only by what is brought in.
    pub(super) fn for_experts(
        rates: &Rates,
        asked: Option<&[Lane]>,
        top_k: usize,
        miss_rate: f64,
        bytes: usize,
    ) -> Self {
        if let Some(lanes) = asked {
            return Self::of(rates, lanes);
        }
        let seconds = |mix: &Self| {
            let trips = if mix.direct == 0.0 || mix.cpu > 0.0 { LOST_TRIPS } else { 0.0 };
            // The binomial distribution, term by term.
            let mut ways = 1.0;
            let with_misses = |misses: usize| {
                ways *= if misses == 0 { 1.0 } else { (top_k + 1 - misses) as f64 / misses as f64 };
                let chance = ways * miss_rate.powi(misses as i32) * (1.0 - miss_rate).powi((top_k - misses) as i32);
                chance * mix.seconds_a_byte(misses) * bytes as f64
            };
            trips * rates.round_trip + (0..=top_k).map(with_misses).sum::<f64>()
        };
        let quickest = |sets: [&[Lane]; 2]| {
            let [first, second] = sets.map(|lanes| Self::of(rates, lanes));
            if seconds(&first) <= seconds(&second) { first } else { second }
        };
        let alone = quickest([&[Lane::Direct], &[Lane::Staged]]);
        let both = quickest([&[Lane::Direct, Lane::Cpu], &[Lane::Staged, Lane::Cpu]]);
        if GAIN_OVER_DIRECT * seconds(&both) < seconds(&alone) { both } else { alone }
    }

    /// The seconds for each byte of an expert, when so many are missed and shared as the GPU shares them.
    fn seconds_a_byte(&self, misses: usize) -> f64 {
        let bus = self.staged + self.direct;
        if self.cpu == 0.0 {
            return misses as f64 / bus;
        }
        let fills = misses as f64 * bus / self.total();
        let slower = |fills: f64| (fills / bus).max((misses as f64 - fills) / self.cpu);
        (1.0 - fills.fract()) * slower(fills.floor()) + fills.fract() * slower(fills.ceil())
    }

    /// The mix for a shared expert, whose lanes must not wait for the host.
    pub(super) fn without_cpu(self) -> Self {
        Self { cpu: 0.0, staged: if self.direct > 0.0 { self.staged } else { self.total() }, ..self }
    }

    fn of(rates: &Rates, lanes: &[Lane]) -> Self {
        let direct = rates.direct.filter(|_| lanes.contains(&Lane::Direct));
        let staged = lanes.contains(&Lane::Staged) || (lanes.contains(&Lane::Direct) && direct.is_none());
        let cpu = lanes.contains(&Lane::Cpu);
        // The staged lane needs the threads that the CPU lane has, and the bus that the direct lane has.
        let threads = if staged && cpu { 0.5 } else { 1.0 };
        let bus = if staged && direct.is_some() { 0.5 } else { 1.0 };
        Self {
            staged: if staged { rates.staged * f64::min(threads, bus) } else { 0.0 },
            pins: direct.is_some(),
            lead_bytes: direct.filter(|_| cpu || staged).map_or(0.0, |it| bus * it.alone * rates.host_delay()),
            direct: bus * direct.map_or(0.0, |direct| if cpu { direct.beside_cpu } else { direct.alone }),
            cpu: if cpu { threads * direct.map_or(rates.cpu, |direct| direct.cpu_beside) } else { 0.0 },
        }
    }

    pub(super) fn rate(&self, lane: Lane) -> f64 {
        match lane {
            Lane::Staged => self.staged,
            Lane::Direct => self.direct,
            Lane::Cpu => self.cpu,
        }
    }

    pub(super) fn total(&self) -> f64 {
        self.staged + self.direct + self.cpu
    }

    /// Shares of units of which the direct lane takes `direct`, from 0 to 1.
    pub(super) fn shares(&self, direct: f64, lead: usize) -> Vec<Share> {
        let staged_of_rest = if self.cpu > 0.0 { self.staged / (self.staged + self.cpu) } else { 1.0 };
        let cuts = [0.0, direct, direct + (1.0 - direct) * staged_of_rest, 1.0];
        let cuts = cuts.map(|cut| (cut * WHOLE_SHARE as f64).round() as usize);
        let lead = if cuts[1] > 0 { lead } else { 0 };
        let lanes = [Lane::Direct, Lane::Staged, Lane::Cpu].into_iter().zip(cuts.windows(2));
        let share = |(lane, cut): (Lane, &[usize])| Share { lane, parts: Parts { begin: cut[0], end: cut[1], lead } };
        lanes.filter(|(_, cut)| cut[0] < cut[1]).map(share).collect()
    }
}
