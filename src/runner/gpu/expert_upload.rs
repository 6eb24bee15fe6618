//! The staged lane for experts: the host uploads those that the GPU has found to be missing.

use std::ops::Range;

use bytemuck::cast_slice;

use super::executor::Executor;
use super::host::Wanted;
use crate::Result;
use crate::gpu::Binding;
use crate::lanes::stage;
use crate::plan::routes::{ExpertBatch, UPLOADED};
use crate::plan::{BufferId, ExpertShard, MoeLayout, STAGING_RING};

impl<'a> Executor<'a> {
    fn shard(&self, layer: usize, shard: usize) -> (&'a MoeLayout, &'a ExpertShard) {
        let moe = self.layout.layers[layer].moe.as_ref().expect("the stage was recorded for experts");
        (moe, &moe.shards[shard])
    }

    pub(super) fn await_expert_batches(&mut self, layer: usize) -> Result<()> {
        let experts = self.shard(layer, 0).0.experts();
        let expert_batches = &mut self.host.expert_batches;
        let take = |bytes: &[u8]| {
            cast_slice(&bytes[..experts * size_of::<ExpertBatch>()]).clone_into(expert_batches);
        };
        self.buffers.receive(self.gpu, BufferId::LaneReadBack, take)
    }

    /// Uploads some tokens' missed experts of a shard, each to the slot that its route names.
    pub(super) fn upload_missed(&mut self, layer: usize, shard: usize, tokens: Range<usize>) -> Result<()> {
        let (moe, shard) = self.shard(layer, shard);
        let mut wanted = std::mem::take(&mut self.host.wanted);
        let missed = self
            .host
            .masks
            .routes(tokens)
            .map(|(_, route)| route)
            .filter(|it| it.source == UPLOADED && shard.experts.contains(&(it.expert as usize)));
        wanted.extend(missed.map(|it| Wanted { expert: it.expert, tokens: 1, slot: it.slot as usize }));
        self.upload((moe, shard), wanted, &self.buffers.expert_slots(self.store, shard))
    }

    /// Uploads the experts of some expert batches, side by side in a slot. Those that no token uses are left out.
    pub(super) fn upload_expert_batches(
        &mut self,
        layer: usize,
        shard: usize,
        expert_batches: Range<usize>,
        slot: usize,
    ) -> Result<()> {
        let mut wanted = std::mem::take(&mut self.host.wanted);
        let used = self.host.expert_batches[expert_batches]
            .iter()
            .enumerate()
            .filter(|(_, expert_batch)| expert_batch.tokens > 0);
        wanted.extend(used.map(|(slot, it)| Wanted { expert: it.expert, tokens: it.tokens, slot }));
        self.upload(self.shard(layer, shard), wanted, &self.buffers.get(BufferId::Slot(slot)))
    }

    /// Each expert uploads while the next is staged. `wanted` goes back to the host's lanes, empty.
    fn upload(
        &mut self,
        (moe, shard): (&MoeLayout, &ExpertShard),
        mut wanted: Vec<Wanted>,
        slots: &Binding,
    ) -> Result<()> {
        let Self { gpu, pool, buffers, submitter, host, .. } = self;
        let mut done = 0;
        self.store.each_expert(moe, shard, wanted.iter().map(|it| (it.expert, it.tokens)), |_, bytes| {
            host.uploads += 1;
            let ring = BufferId::Staging(host.uploads % STAGING_RING);
            let (staging, to) =
                (buffers.mapped_buffer(ring), slots.slice(wanted[done].slot * bytes.len(), bytes.len()));
            staging.write(gpu, |out| stage(pool, out, bytes, &mut || ()))?;
            submitter.queue(gpu.encode_copy(&staging.binding(), &to, bytes.len()), ring);
            done += 1;
            submitter.submit(gpu, buffers)
        })?;
        wanted.clear();
        host.wanted = wanted;
        Ok(())
    }
}
