//! The weights in their tiers, and the host's side of the lanes.

mod disk;
mod host_ffn;
mod picks;
mod probe;
mod staging;
mod store;

pub(crate) use disk::DiskCounts;
pub(crate) use host_ffn::{HostFfn, Listed, Reader};
pub(crate) use picks::pick;
pub(crate) use probe::{Workload, rates};
pub(crate) use staging::{Fired, FiredSlice, copy_in_parallel, stage, stage_from_disk};
pub(crate) use store::{Refusal, Store};
