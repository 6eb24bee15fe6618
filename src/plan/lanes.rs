//! Which lanes run the cold units, and in what shares.

use std::ops::Range;

use super::{Lane, Rates};

/// Shares of a list are counted in this many parts, so that the CPU and the GPU cut it alike.
pub(crate) const WHOLE_SHARE: u32 = 4096;

/// A second lane costs a wait in every layer, so it must add this much to be worth it.
const WORTHWHILE_GAIN: f64 = 1.1;

/// A lane's part of some units.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub lane: Lane,
    /// Of [`WHOLE_SHARE`].
    pub parts: Range<u32>,
}

/// The entries of a list of `length` that `parts` of it hold.
pub(crate) fn entries_in(parts: &Range<u32>, length: usize) -> Range<usize> {
    let cut = |part: u32| length * part as usize / WHOLE_SHARE as usize;
    cut(parts.start)..cut(parts.end)
}

/// The bytes a second that each lane adds while all of them run; 0 for a lane that is left out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Mix {
    pub staged: f64,
    pub direct: f64,
    pub cpu: f64,
}

impl Mix {
    /// The quickest mix, or the one that is `asked` for. Staging stands in for a direct lane that does not work.
    pub(super) fn choose(rates: &Rates, gate_first: bool, asked: Option<&[Lane]>) -> Self {
        // The gates are then about half of the bytes, and the staged lane's threads read them where they lie.
        let staged = if gate_first { 2.0 / (rates.staged.recip() + rates.cpu.recip()) } else { rates.staged };
        let rates = &Rates { staged, ..*rates };
        if let Some(lanes) = asked {
            return Self::of(rates, lanes);
        }
        let alone = Lane::ALL.map(|lane| Self::of(rates, &[lane]));
        let best = alone.into_iter().max_by(|a, b| a.total().total_cmp(&b.total())).unwrap_or_default();
        let both = Self::of(rates, &[Lane::Direct, Lane::Cpu]);
        if both.total() > WORTHWHILE_GAIN * best.total() { both } else { best }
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
    pub(super) fn shares(&self, direct: f64) -> Vec<Share> {
        let staged_of_rest = if self.cpu > 0.0 { self.staged / (self.staged + self.cpu) } else { 1.0 };
        let cuts = [0.0, direct, direct + (1.0 - direct) * staged_of_rest, 1.0];
        let cuts = cuts.map(|cut| (cut * f64::from(WHOLE_SHARE)).round() as u32);
        let lanes = [Lane::Direct, Lane::Staged, Lane::Cpu].into_iter().zip(cuts.windows(2));
        lanes.map(|(lane, cut)| Share { lane, parts: cut[0]..cut[1] }).filter(|it| !it.parts.is_empty()).collect()
    }
}
