//! The cores of Windows, which calls each hardware thread a CPU set.
#![allow(unsafe_code)]

use std::io;

use windows::Win32::System::SystemInformation::{
    CpuSetInformation, GetSystemCpuSetInformation, SYSTEM_CPU_SET_INFORMATION, SYSTEM_CPU_SET_INFORMATION_0_0 as CpuSet,
};
use windows::Win32::System::Threading::{
    GetCurrentProcess, GetCurrentThread, GetProcessAffinityMask, GetProcessDefaultCpuSets,
    PROCESS_POWER_THROTTLING_CURRENT_VERSION, PROCESS_POWER_THROTTLING_EXECUTION_SPEED, PROCESS_POWER_THROTTLING_STATE,
    ProcessPowerThrottling, SetProcessInformation, SetThreadSelectedCpuSets,
};

use super::Processor;

/// Those within the process's affinity mask, and within its default CPU sets if it has any.
pub(super) fn allowed_processors() -> Option<Vec<Processor>> {
    let mut sets = system_cpu_sets()?;
    let defaults = default_cpu_sets(sets.len())?;
    sets.retain(|set| defaults.is_empty() || defaults.contains(&set.Id));
    if let Some(mask) = narrowed_affinity() {
        // A mask covers one group of up to 64 processors. The first stands for whichever that is.
        sets.retain(|set| set.Group == 0 && mask >> set.LogicalProcessorIndex & 1 == 1);
    }
    // The faster a core, the higher its class.
    let fastest = sets.iter().map(|set| set.EfficiencyClass).max()?;
    let processor = |set: &CpuSet| Processor {
        id: set.Id,
        core: u32::from(set.Group) << 8 | u32::from(set.CoreIndex),
        is_efficiency_core: set.EfficiencyClass < fastest,
    };
    Some(sets.iter().map(processor).collect())
}

/// An affinity mask still overrules this choice.
pub(super) fn keep_this_thread_on(processors: &[u32]) -> io::Result<()> {
    // SAFETY: the calling thread's handle is always valid, and the call only reads the slice.
    Ok(unsafe { SetThreadSelectedCpuSets(GetCurrentThread(), processors) }.ok()?)
}

/// Windows slows a process whose window is in the background, and moves its threads to efficiency cores. This asks it not to.
pub(in crate::cpu) fn decline_throttling() {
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

fn system_cpu_sets() -> Option<Vec<CpuSet>> {
    const RECORD_BYTES: usize = size_of::<SYSTEM_CPU_SET_INFORMATION>();
    let mut bytes = 0;
    // SAFETY: with no buffer, the call fails and writes only the size that it needs.
    let _ = unsafe { GetSystemCpuSetInformation(None, 0, &mut bytes, None, None) };
    let mut records = vec![SYSTEM_CPU_SET_INFORMATION::default(); (bytes as usize).div_ceil(RECORD_BYTES)];
    // SAFETY: the buffer holds at least `bytes`.
    unsafe { GetSystemCpuSetInformation(Some(records.as_mut_ptr()), bytes, &mut bytes, None, None) }.ok().ok()?;
    // A later Windows may have other records, which an array of these would misread.
    if records.iter().any(|record| record.Size as usize != RECORD_BYTES || record.Type != CpuSetInformation) {
        return None;
    }
    // SAFETY: the union has this one member, whose fields are all integers.
    Some(records.iter().map(|record| unsafe { record.Anonymous.CpuSet }).collect())
}

/// The CPU sets that the application chose for its threads, of which there are no more than `most`.
fn default_cpu_sets(most: usize) -> Option<Vec<u32>> {
    let (mut ids, mut count) = (vec![0; most], 0);
    // SAFETY: this process's handle is always valid, and the call writes only within the slice and to `count`.
    unsafe { GetProcessDefaultCpuSets(GetCurrentProcess(), Some(&mut ids), &mut count) }.ok().ok()?;
    ids.truncate(count as usize);
    Some(ids)
}

/// The process's affinity mask, if it leaves out any processor.
fn narrowed_affinity() -> Option<u64> {
    let (mut process, mut system) = (0, 0);
    // SAFETY: this process's handle is always valid, and both pointers are to masks that outlive the call.
    unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut process, &mut system) }.ok()?;
    (process != system).then_some(process as u64)
}
