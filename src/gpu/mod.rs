//! The device, its memory, and the kernels that run on it.

mod adapter;
mod barriers;
mod borrowed;
mod call;
pub(crate) mod check;
mod codebooks;
mod command_list;
mod counter;
mod device;
mod disk_cache;
mod exchange;
mod extent;
pub(crate) mod kernels;
mod mapped_buffer;
mod memory;
mod native;
mod pipelines;
mod shader;
#[cfg(test)]
pub(crate) mod testing;
mod timer;
#[cfg(test)]
mod translation;
mod tuning;

pub(crate) use adapter::{adapters, choose, find_adapter, why_no_gpu};
pub(crate) use borrowed::BorrowedDevice;
pub(crate) use call::{Call, Command};
pub(crate) use command_list::{CommandList, Parameters};
pub(crate) use counter::Encoded;
pub(crate) use device::{Gpu, Submission};
pub(crate) use disk_cache::CacheFile;
pub(crate) use exchange::Exchange;
pub(crate) use extent::{Amount, Extent};
pub(crate) use mapped_buffer::MappedBuffer;
pub(crate) use memory::{Allocation, Binding};
pub(crate) use native::{Pinned, heaps};
pub(crate) use timer::{KernelTime, Timer};
pub(crate) use tuning::Tuning;
