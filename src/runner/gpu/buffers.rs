//! The plan's workspace, allocated.

use std::collections::HashMap;

use super::batching::most_gemv_rows;
use crate::Result;
use crate::gpu::{Allocation, Binding, Exchange, Gpu, MappedBuffer};
use crate::lanes::Store;
use crate::model::{Config, Ffn};
use crate::plan::routes::{Route, route_pitch};
use crate::plan::{BufferId, ExpertShard, Plan};

/// The words that tell the host which of a layer's units a token runs: a mask, or its routes.
pub(super) fn selection_words(ffn: Ffn) -> usize {
    match ffn {
        Ffn::Dense(dense) => dense.ffn_size / 32,
        Ffn::Moe(moe) => route_pitch(moe.top_k) * size_of::<Route>() / 4,
        Ffn::None => 0,
    }
}

#[derive(Default)]
pub(super) struct Buffers {
    plain: HashMap<BufferId, Allocation>,
    mapped_buffers: HashMap<BufferId, MappedBuffer>,
    pub exchange: Option<Exchange>,
}

impl Buffers {
    pub(super) fn new(gpu: &Gpu, plan: &Plan, config: &Config) -> Result<Self> {
        let (tokens, mask_words) =
            (most_gemv_rows(&plan.layout, plan.pace.segments), config.most(|layer| selection_words(layer.ffn)));
        let exchange = plan.exchange.then(|| Exchange::new(gpu, tokens, config.hidden_size, mask_words)).transpose()?;
        let mut buffers = Self { exchange, ..Self::default() };
        for (buffer, bytes) in plan.workspace.buffers() {
            let mapped_buffer = match buffer {
                BufferId::BatchUpload | BufferId::PageUpload | BufferId::CpuSumUpload | BufferId::Staging(_) => {
                    MappedBuffer::for_upload(gpu, bytes)?
                }
                BufferId::ReadBack | BufferId::LaneReadBack => MappedBuffer::for_download(gpu, bytes)?,
                _ => {
                    buffers.plain.insert(buffer, gpu.allocate(bytes)?);
                    continue;
                }
            };
            buffers.mapped_buffers.insert(buffer, mapped_buffer);
        }
        Ok(buffers)
    }

    pub(super) fn get(&self, buffer: BufferId) -> Binding {
        self.plain.get(&buffer).map_or_else(|| self.mapped_buffer(buffer).binding(), Allocation::binding)
    }

    /// As `get`, for a buffer of the kernels that the plan may not have.
    pub(super) fn find(&self, buffer: BufferId) -> Option<Binding> {
        self.plain.get(&buffer).map(Allocation::binding)
    }

    pub(super) fn mapped_buffer(&self, buffer: BufferId) -> &MappedBuffer {
        &self.mapped_buffers[&buffer]
    }

    /// Waits for what the GPU has handed over, and reads it only if all the work before it has run.
    pub(super) fn receive(&self, gpu: &Gpu, buffer: BufferId, read: impl FnOnce(&[u8])) -> Result<()> {
        gpu.verify_count()?;
        self.mapped_buffer(buffer).read(gpu, read)
    }

    /// Where GEMVs read the experts of a shard from.
    pub(super) fn expert_slots(&self, store: &Store, shard: &ExpertShard) -> Binding {
        shard.cache.and_then(|cache| store.binding(cache)).unwrap_or_else(|| self.get(BufferId::PassingExperts))
    }
}
