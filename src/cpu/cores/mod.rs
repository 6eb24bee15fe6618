//! How many threads to use, and on which cores.
//!
//! The pool's threads steal work, so an efficiency core adds what it can to a long job. But a token is hundreds of short
//! stages, each of which waits for its slowest item, and a few performance cores read most of what memory can give.
//! So efficiency cores are used only where they are many. This is a rule and not a measurement, because the order of
//! some sums depends on the number of threads, and a seed must repeat.

#[cfg_attr(any(target_os = "linux", target_os = "android"), path = "linux.rs")]
#[cfg_attr(target_vendor = "apple", path = "apple.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(target_os = "linux", target_os = "android", target_vendor = "apple", windows)), path = "other.rs")]
mod system;

use std::collections::HashSet;

#[cfg(windows)]
pub(super) use self::system::decline_throttling;

/// About how many efficiency cores do the work of one performance core.
const EFFICIENCY_CORES_PER_PERFORMANCE_CORE: usize = 2;

/// A hardware thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Processor {
    /// The system's number for the hardware thread.
    id: u32,
    /// A number that the hardware threads of one physical core share.
    core: u32,
    is_efficiency_core: bool,
}

/// The hardware threads that the calling thread may run on, and so those that it starts.
pub(super) struct Topology(Vec<Processor>);

/// The hardware threads of the performance cores, by the system's numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct PerformanceCores(Vec<u32>);

/// One thread for each physical core that is worth using.
/// A second thread on a core adds no bandwidth, and its spinning slows the first.
pub(crate) fn default_threads() -> usize {
    // On Linux this honours the affinity mask and the cgroup's quota, but it counts hardware threads.
    let processors = std::thread::available_parallelism().map_or(1, usize::from);
    Topology::allowed()
        .map(|topology| topology.useful_cores())
        .or_else(|| sysinfo::System::physical_core_count().ok())
        .map_or(processors, |cores| cores.clamp(1, processors))
}

impl Topology {
    /// `None` if the system does not tell.
    pub(super) fn allowed() -> Option<Self> {
        system::allowed_processors().filter(|processors| !processors.is_empty()).map(Self)
    }

    /// The performance cores, and the efficiency cores too if together they can do at least as much.
    fn useful_cores(&self) -> usize {
        let (performance, efficiency) = self.count_cores();
        if efficiency >= EFFICIENCY_CORES_PER_PERFORMANCE_CORE * performance {
            performance + efficiency
        } else {
            performance
        }
    }

    /// Where a pool of so many `threads` should stay. `None` if the cores are all alike, or if the threads outnumber the
    /// performance cores.
    pub(super) fn cores_for(&self, threads: usize) -> Option<PerformanceCores> {
        let (performance, efficiency) = self.count_cores();
        if efficiency == 0 || threads > performance {
            return None;
        }
        Some(PerformanceCores(self.0.iter().filter(|it| !it.is_efficiency_core).map(|it| it.id).collect()))
    }

    /// The numbers of performance cores and of efficiency cores.
    fn count_cores(&self) -> (usize, usize) {
        let cores: HashSet<_> = self.0.iter().map(|it| (it.core, it.is_efficiency_core)).collect();
        let efficiency = cores.iter().filter(|(_, is_efficiency_core)| *is_efficiency_core).count();
        (cores.len() - efficiency, efficiency)
    }
}

impl PerformanceCores {
    /// Keeps the calling thread on these cores for the rest of its life, among which the system still moves it.
    pub(super) fn keep_this_thread(&self) {
        if let Err(error) = system::keep_this_thread_on(&self.0) {
            log::debug!("a thread may run on efficiency cores: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As Intel numbers them: first the two hardware threads of each performance core, and then the efficiency cores.
    fn hybrid(performance: u32, efficiency: u32) -> Topology {
        let processor = |id| {
            let is_efficiency_core = id >= 2 * performance;
            Processor { id, core: if is_efficiency_core { id } else { id / 2 }, is_efficiency_core }
        };
        Topology((0..2 * performance + efficiency).map(processor).collect())
    }

    #[test]
    fn efficiency_cores_count_only_where_they_are_many() {
        for (performance, efficiency, threads) in [(8, 0, 8), (6, 8, 6), (4, 7, 4), (8, 16, 24), (2, 8, 10), (0, 4, 4)]
        {
            assert_eq!(hybrid(performance, efficiency).useful_cores(), threads, "{performance} and {efficiency}");
        }
    }

    #[test]
    fn threads_keep_to_the_performance_cores_only_if_each_can_have_one() {
        for threads in [1, 2] {
            assert_eq!(hybrid(2, 8).cores_for(threads), Some(PerformanceCores(vec![0, 1, 2, 3])));
        }
        assert_eq!(hybrid(2, 8).cores_for(3), None);
        assert_eq!(hybrid(8, 0).cores_for(4), None);
        assert_eq!(hybrid(0, 8).cores_for(1), None);
    }
}
