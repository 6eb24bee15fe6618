//! Executes a recorded forward pass, doing the host's part of the lanes between its submissions.

use std::time::Instant;

use bytemuck::cast_slice;

use super::buffers::Buffers;
use super::graph::{Counted, Stage};
use super::host::HostLanes;
use super::results::{Results, read_logits};
use super::submitter::Submitter;
use crate::Result;
use crate::cpu::Pool;
use crate::gpu::Gpu;
use crate::lanes::{FiredSlice, Reader, Store, stage, stage_from_disk};
use crate::plan::{BufferId, Lane, Layout, Parts, Place, Tier};
use crate::runner::batch::{OutputRow, Outputs};
use crate::runner::meter::Meter;
use crate::runner::profile::HostTimes;

pub(super) struct Executor<'a> {
    pub gpu: &'a Gpu,
    pub layout: &'a Layout,
    pub store: &'a Store,
    pub pool: &'a Pool,
    pub buffers: &'a Buffers,
    pub submitter: &'a mut Submitter,
    pub host: &'a mut HostLanes,
    pub times: &'a mut HostTimes,
    /// There is one if every row is decoded, and what they read can be counted.
    pub meter: Option<&'a mut Meter>,
    pub tokens: usize,
}

impl Executor<'_> {
    pub(super) fn execute(&mut self, stages: &[Stage]) -> Result<()> {
        for (index, stage) in stages.iter().enumerate() {
            let start = Instant::now();
            self.execute_stage(stage, stages.get(index + 1))?;
            let spent = match stage {
                Stage::Submit(_) => &mut self.times.submitting,
                Stage::Await { .. } | Stage::AwaitExpertBatches { .. } => &mut self.times.waiting_for_layers,
                Stage::CpuLane { .. } => &mut self.times.cpu_lane,
                Stage::Gates { .. }
                | Stage::Fill { .. }
                | Stage::UploadMissed { .. }
                | Stage::UploadExpertBatches { .. } => &mut self.times.staging,
            };
            *spent += start.elapsed().as_secs_f64();
        }
        Ok(())
    }

    fn execute_stage(&mut self, stage: &Stage, next: Option<&Stage>) -> Result<()> {
        match stage {
            Stage::Submit(mapped_buffers) => self.submit(mapped_buffers, next),
            Stage::Await { layer } => {
                self.host.receive(self.gpu, self.buffers, &self.layout.layers[*layer], self.tokens)?;
                if let Some(next) = self.layout.guessed_by(*layer).filter(|next| next.is_on_disk()) {
                    self.store.read_ahead(next, self.host.masks.guessed_misses());
                }
                Ok(())
            }
            Stage::Gates { layer, units, parts, token } => {
                self.gates(*layer, *units, *parts, *token);
                Ok(())
            }
            Stage::Fill { ring, slot, place, slice } => self.fill(*ring, *slot, *place, slice.as_ref()),
            Stage::UploadMissed { layer, shard, tokens } => self.upload_missed(*layer, *shard, tokens.clone()),
            Stage::AwaitExpertBatches { layer } => self.await_expert_batches(*layer),
            Stage::UploadExpertBatches { layer, shard, expert_batches, slot } => {
                self.upload_expert_batches(*layer, *shard, expert_batches.clone(), *slot)
            }
            Stage::CpuLane { layer, units } => self.cpu_lane(*layer, units),
        }
    }

    fn submit(&mut self, mapped_buffers: &[BufferId], next: Option<&Stage>) -> Result<()> {
        self.submitter.queue_next(self.gpu, mapped_buffers);
        match next {
            // A fill submits once its threads are at work, which keeps the bus busy. Not from pinned memory, which a
            // submission frees if it finds the device lost.
            Some(Stage::Fill { place, .. }) if place.tier == Tier::Host => Ok(()),
            Some(Stage::Await { .. }) => self.submitter.submit_and_encode(self.gpu, self.buffers, self.pool),
            _ => self.submitter.submit(self.gpu, self.buffers),
        }
    }

    fn gates(&mut self, layer: usize, index: usize, parts: Parts, token: usize) {
        let units = &self.layout.layers[layer].units[index];
        let picked = self.host.find_fired(Reader { store: self.store, pool: self.pool }, units, parts, token);
        if let Some(meter) = &mut self.meter {
            meter.add_list(layer, units, Some(Lane::Staged), picked, [picked, self.host.fired.len()]);
        }
    }

    fn fill(&mut self, ring: usize, slot: usize, place: Place, slice: Option<&FiredSlice>) -> Result<()> {
        let Self { gpu, pool, buffers, submitter, .. } = self;
        let mut submitted = Ok(());
        let mut meanwhile = || {
            submitted = submitter.submit(gpu, buffers);
            submitter.encoder.encode_ahead(gpu);
        };
        let staging = buffers.mapped_buffer(BufferId::Staging(ring));
        let bytes = staging.write(gpu, |out| match slice {
            Some(slice) => Ok(self.host.fired.stage(pool, out, self.store.bytes(place), slice, &mut meanwhile)),
            None if place.tier == Tier::Disk => stage_from_disk(pool, out, self.store.read_all(place)),
            None => Ok(stage(pool, out, self.store.bytes(place), &mut meanwhile)),
        })??;
        submitter.queue(
            gpu.encode_copy(&staging.binding(), &buffers.get(BufferId::Slot(slot)), bytes),
            BufferId::Staging(ring),
        );
        submitted
    }

    fn cpu_lane(&mut self, layer: usize, units: &[usize]) -> Result<()> {
        let reader = Reader { store: self.store, pool: self.pool };
        let exchange = self.buffers.exchange.as_ref();
        self.host.run_cpu_lane(reader, &self.layout.layers[layer], units, exchange, |units, picked, fired| {
            if let Some(meter) = &mut self.meter {
                meter.add_list(layer, units, Some(Lane::Cpu), picked, [picked, fired]);
            }
        })?;
        if exchange.is_some() {
            return Ok(());
        }
        let (upload, sums) = (self.buffers.mapped_buffer(BufferId::CpuSumUpload), self.host.sums());
        upload.write(self.gpu, |mut out| out.slice(..size_of_val(sums)).copy_from_slice(cast_slice(sums)))
    }

    /// Waits for the pass to end, and takes its results. They include as much of the residual, and of any several streams, as
    /// `returned` has room for.
    pub(super) fn collect(
        &mut self,
        counted: &[Counted],
        rows: &[OutputRow],
        outputs: &mut Outputs,
        returned: [&mut [f32]; 2],
    ) -> Result<()> {
        let start = Instant::now();
        self.submitter.encoder.encode_ahead(self.gpu);
        self.submitter.encoder.end_pass();
        self.buffers.receive(self.gpu, BufferId::ReadBack, |bytes| {
            let results = Results::new(self.buffers, bytes);
            results.take_scores(rows, outputs);
            for (out, values) in returned.into_iter().zip(results.returned) {
                out.copy_from_slice(&values[..out.len()]);
            }
            if let Some(meter) = &mut self.meter {
                results.count(self.layout, counted, self.tokens, meter);
            }
        })?;
        for (index, row) in rows.iter().enumerate() {
            if row.top_k_suffices && outputs.top_k[index].is_empty() {
                read_logits(self.gpu, self.buffers, index, outputs)?;
            }
        }
        self.times.waiting_for_logits += start.elapsed().as_secs_f64();
        self.submitter.encoder.timer.as_mut().map_or(Ok(()), |timer| timer.collect(self.gpu))
    }
}
