//! Times the variants of the kernels that a device offers, and remembers the quickest for its driver.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::workloads::{Stopwatch, Workload};
use crate::Result;
use crate::format::block::Format;
use crate::gpu::{CacheFile, Gpu, Tuning};

/// How many times as quick a variant must be to replace an earlier one, so that noise does not choose.
const LEAST_GAIN: f64 = 1.05;

impl Gpu {
    /// The quickest tuning among those that use no more than the device's own does.
    pub(crate) fn quickest_tuning(&self) -> Result<Tuning> {
        if !self.tuning.chooses_by_timing {
            return Ok(self.tuning);
        }
        let mut hasher = DefaultHasher::new();
        (self.pipelines.sources(), format!("{:?} {:?}", self.info, self.tuning)).hash(&mut hasher);
        let file = CacheFile::new(&format!("kernel-choice-{:016x}.json", hasher.finish()));
        let remembered = file.read().and_then(|json| self.tuning.overridden(str::from_utf8(&json).ok()?).ok());
        if let Some(tuning) = remembered {
            return Ok(tuning);
        }
        let quickest = time_variants(self)?;
        // This also frees the bench's buffers.
        self.finish()?;
        file.write(serde_json::json!(quickest).to_string().as_bytes());
        Ok(quickest)
    }
}

pub(super) fn time_variants(gpu: &Gpu) -> Result<Tuning> {
    let stopwatch = Stopwatch::new(gpu);
    choose(gpu.tuning, &|workload, tunings| stopwatch.seconds(workload, tunings))
}

/// Gives the seconds that a workload takes under each of some tunings.
type Time<'a> = dyn Fn(Workload, &[Tuning]) -> Result<Vec<f64>> + 'a;

/// Chooses among what is `offered`. The kernels that round less come first, and so win a tie.
fn choose(offered: Tuning, time: &Time) -> Result<Tuning> {
    let plain = choose_gemvs(offered.with_float_gemm(), time)?;
    let mut gemms: Vec<_> = plain.with_each_tile().collect();
    if offered.half_gemm {
        gemms.extend(Tuning { half_gemm: true, ..plain }.with_each_tile());
    }
    let float_gemms = gemms.len();
    if offered.matrix_side > 0 {
        gemms.push(Tuning { matrix_side: offered.matrix_side, ..plain });
    }
    if offered.integer_gemm && plain.integer_dot {
        gemms.extend(Tuning { integer_gemm: true, ..plain }.with_each_tile());
    }
    let seconds = time(Workload::Prompt, &gemms)?;
    // Beside the integer GEMM, a float one still runs what is unquantised or stored by neuron.
    let chosen =
        Tuning { half_gemm: quickest(&gemms[..float_gemms], &seconds).half_gemm, ..quickest(&gemms, &seconds) };
    if !chosen.attends_on_matrices() {
        return Ok(chosen);
    }
    quickest_at(Workload::Attention, &[Tuning { matrix_attention: false, ..chosen }, chosen], time)
}

/// A depth sets the size of a GEMV's teams for one token and for a few alike, so a token's bits stay the same in company.
fn choose_gemvs(offered: Tuning, time: &Time) -> Result<Tuning> {
    let mut chosen = offered;
    if offered.integer_dot {
        chosen = quickest_at(Workload::FewTokens, &[chosen, Tuning { integer_dot: false, ..chosen }], time)?;
    }
    let usual =
        [(3, 2), (2, 2), (4, 2), (3, 4), (4, 4)].map(|(dot_depth, dot_rows)| Tuning { dot_depth, dot_rows, ..chosen });
    chosen = quickest_at(Workload::OneToken(Format::Q4_0), &usual, time)?;
    let narrow = [3, 4].map(|narrow_dot_depth| Tuning { narrow_dot_depth, ..chosen });
    quickest_at(Workload::OneToken(Format::Q2_K), &narrow, time)
}

fn quickest_at(workload: Workload, tunings: &[Tuning], time: &Time) -> Result<Tuning> {
    Ok(quickest(tunings, &time(workload, tunings)?))
}

fn quickest(tunings: &[Tuning], seconds: &[f64]) -> Tuning {
    let better = |best: usize, index: usize| if LEAST_GAIN * seconds[index] < seconds[best] { index } else { best };
    tunings[(1..tunings.len()).fold(0, better)]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is chosen among every feature, where each workload takes these `seconds`.
    fn chosen_by(seconds: impl Fn(Workload, &Tuning) -> f64) -> Tuning {
        let offered = Tuning { integer_dot: true, integer_gemm: true, half_gemm: true, ..Tuning::BASELINE };
        let offered = Tuning { matrix_side: 8, matrix_attention: true, ..offered };
        choose(offered, &|workload, all| Ok(all.iter().map(|it| seconds(workload, it)).collect())).unwrap()
    }

    #[test]
    fn a_feature_is_used_only_where_it_is_clearly_faster() {
        // The seconds are those of integer GEMVs, and of GEMMs in f16, in integers and on matrix units. f32 takes 1.
        let chosen = |[gemv, halves, bytes, matrices]: [f64; 4]| {
            let it = chosen_by(|workload, it| match workload {
                Workload::FewTokens if it.integer_dot => gemv,
                Workload::Prompt if it.matrix_side > 0 => matrices,
                Workload::Prompt if it.integer_gemm => bytes,
                Workload::Prompt if it.half_gemm => halves,
                _ => 1.0,
            });
            [it.integer_dot, it.sums_in_halves(), it.has_byte_inputs(), it.matrix_side > 0]
        };
        assert_eq!(chosen([0.5, 0.7, 0.4, 0.2]), [true, false, false, true]);
        assert_eq!(chosen([0.5, 0.7, 0.4, 0.9]), [true, true, true, false]);
        assert_eq!(chosen([0.5, 9.0, 0.4, 0.9]), [true, false, true, false]);
        assert_eq!(chosen([2.0, 0.7, 0.4, 0.9]), [false, true, false, false]);
        assert_eq!(chosen([0.9, 0.98, 0.98, 0.98]), [true, false, false, false]);
    }

    #[test]
    fn attention_is_timed_apart_from_the_gemms() {
        for (seconds, is_used) in [(0.5, true), (1.5, false)] {
            let chosen = chosen_by(|workload, it| match workload {
                Workload::Prompt if it.matrix_side > 0 => 0.5,
                Workload::Attention if it.attends_on_matrices() => seconds,
                _ => 1.0,
            });
            assert_eq!((chosen.matrix_side, chosen.attends_on_matrices()), (8, is_used));
        }
    }

    #[test]
    fn usual_and_narrow_formats_get_their_own_constants() {
        let chosen = chosen_by(|workload, it| match workload {
            Workload::OneToken(Format::Q4_0) if (it.dot_depth, it.dot_rows) == (3, 4) => 0.8,
            Workload::OneToken(Format::Q2_K) if it.narrow_dot_depth == 4 => 0.8,
            _ => 1.0,
        });
        assert_eq!((chosen.dot_depth, chosen.dot_rows, chosen.narrow_dot_depth), (3, 4, 4));
    }
}
