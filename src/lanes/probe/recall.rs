//! Remembers the rates, which keeps the plan, and so the output, the same from run to run.

use crate::Result;
use crate::gpu::CacheFile;
use crate::plan::Rates;

/// What a probe found.
pub(super) struct Measured {
    pub rates: Rates,
    /// False if RAM was so short that the caches held the probe's weights, which flatters the rates.
    pub is_typical: bool,
}

/// The rates in `file`, or new ones. Where a direct lane is possible, rates without one record a failure, which may
/// have been a passing lack of memory, so the probe runs again.
pub(super) fn recall_or_measure(
    file: &CacheFile,
    direct_is_possible: bool,
    measure: impl FnOnce() -> Result<Measured>,
) -> Result<Rates> {
    let remembered = file.read().and_then(|json| serde_json::from_slice::<Rates>(&json).ok());
    let remembered = remembered.filter(Rates::is_plausible);
    if let Some(rates) = remembered.filter(|rates| rates.direct.is_some() || !direct_is_possible) {
        return Ok(rates);
    }
    let Measured { rates, is_typical } = measure()?;
    // After the same failure the other lanes keep their rates, so that runs repeat on such a machine too.
    if let Some(remembered) = remembered.filter(|_| rates.direct.is_none()) {
        return Ok(remembered);
    }
    if is_typical {
        file.write(&serde_json::to_vec(&rates).unwrap_or_default());
    }
    Ok(rates)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::DirectRates;

    fn rates(cpu: f64, has_direct: bool) -> Rates {
        let direct =
            DirectRates { alone: 9.0, beside_cpu: 8.0, cpu_beside: 7.0, posts_early: true, cpu_delay: Some(0.2) };
        let direct = has_direct.then_some(direct);
        Rates { vram: 99.0, staged: 5.0, cpu, round_trip: 0.1, direct, multiply_adds: None }
    }

    #[test]
    fn a_failed_direct_lane_is_tried_again_until_it_works() {
        let folder = tempfile::tempdir().unwrap();
        let file = CacheFile::at(folder.path().join("rates"));
        let with = |rates| recall_or_measure(&file, true, || Ok(Measured { rates, is_typical: true })).unwrap();
        assert_eq!(with(rates(10.0, false)), rates(10.0, false));
        assert_eq!(with(rates(11.0, false)), rates(10.0, false));
        assert_eq!(with(rates(12.0, true)), rates(12.0, true));
        assert_eq!(with(rates(13.0, true)), rates(12.0, true));
    }

    #[test]
    fn a_cramped_probe_is_forgotten_and_a_device_that_cannot_pin_is_measured_once() {
        let folder = tempfile::tempdir().unwrap();
        let file = CacheFile::at(folder.path().join("rates"));
        let with = |rates, is_typical| recall_or_measure(&file, false, || Ok(Measured { rates, is_typical })).unwrap();
        assert_eq!(with(rates(10.0, false), false), rates(10.0, false));
        assert_eq!(with(rates(11.0, false), true), rates(11.0, false));
        assert_eq!(recall_or_measure(&file, false, || panic!("it is remembered")).unwrap(), rates(11.0, false));
    }
}
