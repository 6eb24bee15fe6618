//! The cores of macOS and iOS, which tell how many there are of each kind but bind no thread to any.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::{io, ptr};

use super::Processor;

/// One for each physical core, under made-up numbers.
pub(super) fn allowed_processors() -> Option<Vec<Processor>> {
    let cores = sysctl(c"hw.physicalcpu")?;
    // Level 0 is the fastest. Systems before macOS 12 name no levels.
    let performance_cores = sysctl(c"hw.perflevel0.physicalcpu").unwrap_or(cores);
    Some((0..cores).map(|id| Processor { id, core: id, is_efficiency_core: id >= performance_cores }).collect())
}

/// The scheduler chooses a kind of core by a thread's quality of service, and prefers performance cores for this one.
pub(super) fn keep_this_thread_on(_processors: &[u32]) -> io::Result<()> {
    // SAFETY: the call takes no pointer, and changes only how the calling thread is scheduled.
    match unsafe { libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_USER_INITIATED, 0) } {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}

fn sysctl(name: &CStr) -> Option<u32> {
    let (mut value, mut bytes) = (0u32, size_of::<u32>());
    // SAFETY: the name ends in a zero, the call writes at most `bytes` to `value`, and a null new value sets nothing.
    let status = unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &mut bytes, ptr::null_mut(), 0) };
    (status == 0).then_some(value)
}
