//! Brings the start of a guessed expert over the bus, inside the GEMVs that run before it is chosen.

use super::GRID_LIMIT;
use crate::gpu::shader::Define;
use crate::gpu::{Binding, Call};
use crate::plan::routes::ABSENT;

/// The chunks of 16 bytes that each thread loads. All are in flight at once.
const LOADS: usize = 4;

/// A guessed expert on its way to VRAM.
#[derive(Clone)]
pub(crate) struct Prefetch {
    /// A chunk that names the expert, and then room for its first bytes.
    pub buffer: Binding,
    /// All the experts of its layer.
    pub host_copy: Binding,
    pub expert_bytes: usize,
    /// The bus's speed as a share of VRAM's.
    pub bus_share: f64,
    /// The chunks of 16 bytes that the calls so far copy.
    pub chunks: usize,
}

impl Prefetch {
    /// Has a GEMV also copy as much more of the expert as takes it no longer. Any other call is left as it is.
    pub(crate) fn add_to(&mut self, call: Call) -> Call {
        let room = self.expert_bytes.min(self.buffer.bytes - 16) / 16 - self.chunks;
        let chunks = room.min((call.weight_bytes as f64 * self.bus_share) as usize / 16);
        let Some(&Define::Number(threads)) = call.variant.defines.get("THREADS") else { return call };
        let workgroups = chunks.div_ceil(LOADS * threads as usize);
        if call.variant.kernel != "gemv" || chunks == 0 || call.grid.0 + workgroups > GRID_LIMIT {
            return call;
        }
        let (first, (width, height)) = (self.chunks, call.grid);
        self.chunks += chunks;
        call.flag("PREFETCHES", true)
            .number("PREFETCH_LOADS", LOADS)
            .number("ABSENT", ABSENT as usize)
            .bind("next_host_copy", &self.host_copy)
            .bind("next_prefetched", &self.buffer)
            .param("next_expert_chunks", self.expert_bytes / 16)
            .param("first_prefetched", first)
            .param("end_prefetched", self.chunks)
            .param("prefetching_workgroups", workgroups)
            .grid(width + workgroups, height)
    }

    /// Has a `call` that fills slots take from here what has been prefetched of a missed expert.
    pub(super) fn read_by(&self, call: Call) -> Call {
        call.flag("PREFETCHED", true).bind("prefetched", &self.buffer).param("prefetched_chunks", self.chunks)
    }
}
