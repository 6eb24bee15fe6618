//! How many threads to use, and keeping their cores at full speed.

use std::collections::HashSet;
use std::fs::read_to_string;

/// The physical cores that this process may use.
/// A second thread on a core adds no bandwidth, and its spinning slows the first.
pub(crate) fn default_threads() -> usize {
    // This honours the affinity mask and the cgroup's quota, but counts hardware threads.
    let processors = std::thread::available_parallelism().map_or(1, usize::from);
    allowed_cores()
        .or_else(|| sysinfo::System::physical_core_count().ok())
        .map_or(processors, |cores| cores.clamp(1, processors))
}

/// Windows slows a process whose window is in the background, and moves its threads to efficiency cores. This asks it not to.
#[cfg(windows)]
#[allow(unsafe_code)]
pub(super) fn decline_throttling() {
    use windows::Win32::System::Threading::{
        GetCurrentProcess, PROCESS_POWER_THROTTLING_CURRENT_VERSION, PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
        PROCESS_POWER_THROTTLING_STATE, ProcessPowerThrottling, SetProcessInformation,
    };

    let state = PROCESS_POWER_THROTTLING_STATE {
        Version: PROCESS_POWER_THROTTLING_CURRENT_VERSION,
        ControlMask: PROCESS_POWER_THROTTLING_EXECUTION_SPEED,
        StateMask: 0,
    };
    let (pointer, bytes) = ((&raw const state).cast(), size_of_val(&state) as u32);
    // SAFETY: the pointer and the size are those of the record that this class of information takes.
    if let Err(error) = unsafe { SetProcessInformation(GetCurrentProcess(), ProcessPowerThrottling, pointer, bytes) } {
        log::debug!("Windows may throttle this process: {error}");
    }
}

/// The cores within the affinity mask, where Linux reports them.
fn allowed_cores() -> Option<usize> {
    let status = read_to_string("/proc/self/status").ok()?;
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    count_cores(allowed, |processor| {
        read_to_string(format!("/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list")).ok()
    })
}

/// Counts the distinct cores in a list of processors such as `0-3,8`.
fn count_cores(list: &str, core_of: impl Fn(usize) -> Option<String>) -> Option<usize> {
    let mut cores = HashSet::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for processor in first.parse().ok()?..=last.parse().ok()? {
            cores.insert(core_of(processor)?);
        }
    }
    Some(cores.len())
}

#[cfg(test)]
mod tests {
    use super::count_cores;

    #[test]
    fn hardware_threads_of_one_core_count_once() {
        let eight_cores = |processor| Some(format!("{},{}", processor % 8, processor % 8 + 8));
        assert_eq!(count_cores("\t0-15\n", eight_cores), Some(8));
        assert_eq!(count_cores("0-2,8,15", eight_cores), Some(4));
        assert_eq!(count_cores("0-3", |_| None), None);
        assert_eq!(count_cores("", eight_cores), None);
    }
}
