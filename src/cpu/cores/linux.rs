//! The cores of Linux and Android, from sysfs and the affinity mask.

use std::fs::read_to_string;
use std::io;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Processor;

/// The mask reflects both `taskset` and the cgroup's cpuset.
pub(super) fn allowed_processors() -> Option<Vec<Processor>> {
    describe(Path::new("/sys"), &affinity()?)
}

pub(super) fn keep_this_thread_on(processors: &[u32]) -> io::Result<()> {
    let mut mask = CpuSet::new();
    for &id in processors {
        mask.set(id as usize);
    }
    Ok(sched_setaffinity(None, &mask)?)
}

/// The processors that the calling thread may run on.
fn affinity() -> Option<Vec<u32>> {
    let mask = sched_getaffinity(None).ok()?;
    Some((0..CpuSet::MAX_CPU).filter(|&id| mask.is_set(id)).map(|id| id as u32).collect())
}

fn describe(sysfs: &Path, allowed: &[u32]) -> Option<Vec<Processor>> {
    let read = |id: u32, name: &str| read_to_string(sysfs.join(format!("devices/system/cpu/cpu{id}/{name}"))).ok();
    let capacity = |id| read(id, "cpu_capacity")?.trim().parse::<u32>().ok();
    let capacities: Vec<_> = allowed.iter().map(|&id| capacity(id)).collect();
    let little_capacity = little_capacity(&capacities);
    // Only Intel's hybrid processors have this list, which holds their performance cores.
    let intels_list = read_to_string(sysfs.join("bus/event_source/devices/cpu_core/cpus")).ok();
    let intels_performance_cores = intels_list.and_then(|list| parse_list(&list));

    let mut processors = Vec::new();
    for (&id, capacity) in allowed.iter().zip(capacities) {
        let core = *parse_list(&read(id, "topology/thread_siblings_list")?)?.first()?;
        let is_efficiency_core = match &intels_performance_cores {
            Some(listed) => !listed.contains(&id),
            None => capacity.is_some() && capacity == little_capacity,
        };
        processors.push(Processor { id, core, is_efficiency_core });
    }
    Some(processors)
}

/// The capacity of big.LITTLE's little cores: the least, if that is under two thirds of the greatest. A phone's middle
/// cores thus count as performance cores.
fn little_capacity(capacities: &[Option<u32>]) -> Option<u32> {
    let (&least, &greatest) = (capacities.iter().flatten().min()?, capacities.iter().flatten().max()?);
    (least < greatest / 3 * 2).then_some(least)
}

/// The processors in a list such as `0-3,8`.
fn parse_list(list: &str) -> Option<Vec<u32>> {
    let mut processors = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        processors.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(processors)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Mutex;

    use tempfile::TempDir;

    use super::*;
    use crate::cpu::Pool;
    use crate::cpu::cores::{PerformanceCores, Topology};

    fn write(sysfs: &TempDir, name: &str, text: impl ToString) {
        let path = sysfs.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.to_string() + "\n").unwrap();
    }

    fn with_siblings(lists: impl IntoIterator<Item = String>) -> TempDir {
        let sysfs = tempfile::tempdir().unwrap();
        for (id, list) in lists.into_iter().enumerate() {
            write(&sysfs, &format!("devices/system/cpu/cpu{id}/topology/thread_siblings_list"), list);
        }
        sysfs
    }

    /// The default number of threads under an affinity mask, and the processors that they keep to.
    fn choice(sysfs: &TempDir, allowed: &str) -> (usize, Option<PerformanceCores>) {
        let topology = Topology(describe(sysfs.path(), &parse_list(allowed).unwrap()).unwrap());
        (topology.useful_cores(), topology.cores_for(topology.useful_cores()))
    }

    fn on(list: &str) -> Option<PerformanceCores> {
        Some(PerformanceCores(parse_list(list).unwrap()))
    }

    #[test]
    fn hardware_threads_of_one_core_count_once() {
        let sysfs = with_siblings((0..16).map(|id| format!("{},{}", id % 8, id % 8 + 8)));
        assert_eq!(choice(&sysfs, "0-15"), (8, None));
        assert_eq!(choice(&sysfs, "0-2,8,15"), (4, None));
        assert_eq!(describe(sysfs.path(), &[15, 16]), None);
    }

    #[test]
    fn intels_performance_cores_are_used_within_the_affinity_mask() {
        let pairs = (0..12).map(|id| format!("{}-{}", id / 2 * 2, id / 2 * 2 + 1));
        let sysfs = with_siblings(pairs.chain((12..20).map(|id| id.to_string())));
        write(&sysfs, "bus/event_source/devices/cpu_core/cpus", "0-11");
        assert_eq!(choice(&sysfs, "0-19"), (6, on("0-11")));
        assert_eq!(choice(&sysfs, "7-13"), (3, on("7-11")));
        assert_eq!(choice(&sysfs, "10-19"), (9, None));
        assert_eq!(choice(&sysfs, "12-15"), (4, None));
    }

    #[test]
    fn only_the_weakest_arm_cores_are_left_out_and_only_if_they_are_much_weaker() {
        let arm = |capacities: [u32; 8], allowed| {
            let sysfs = with_siblings((0..8).map(|id| id.to_string()));
            for (id, capacity) in capacities.into_iter().enumerate() {
                write(&sysfs, &format!("devices/system/cpu/cpu{id}/cpu_capacity"), capacity);
            }
            choice(&sysfs, allowed)
        };
        let three_kinds = [160, 160, 160, 160, 500, 500, 1024, 1024];
        assert_eq!(arm(three_kinds, "0-7"), (4, on("4-7")));
        assert_eq!(arm(three_kinds, "0-3"), (4, None));
        assert_eq!(arm([790, 790, 790, 790, 1024, 1024, 1024, 1024], "0-7"), (8, None));
        assert_eq!(arm([1024; 8], "0-7"), (8, None));
    }

    #[test]
    fn a_pools_workers_keep_to_their_cores_and_its_caller_stays_free() {
        let allowed = affinity().unwrap();
        let last = vec![*allowed.last().unwrap()];
        let pool = Pool::on_cores(3, Some(PerformanceCores(last.clone()))).unwrap();
        let seen = Mutex::new(vec![Vec::new(); 3]);
        pool.run(&|thread| seen.lock().unwrap()[thread] = affinity().unwrap());
        assert_eq!(seen.into_inner().unwrap(), [allowed.clone(), last.clone(), last]);
        drop(pool);
        assert_eq!(affinity().unwrap(), allowed);
    }
}
