//! Plays a recorded forward pass, doing the host's part of the lanes between its submissions.

use std::ops::Range;
use std::time::Instant;

use super::HostTimes;
use super::buffers::Buffers;
use super::feeder::Feeder;
use super::lanes::list_start;
use super::program::{Listed, Stage, Tallied};
use super::record::BATCH_BYTES;
use crate::Result;
use crate::cold::{Store, run_whole_units, stage};
use crate::cpu::{Activations, FeedForward, Pool};
use crate::engine::forward::Pass;
use crate::engine::meter::Meter;
use crate::gpu::Gpu;
use crate::gpu::kernels::Batch;
use crate::model::Description;
use crate::plan::{Lane, Layout, Place, Plan, Work, entries_in};

/// The host's copy of a layer's input and lists, and its scratch.
pub(super) struct HostLanes {
    input: Activations,
    lists: Vec<u32>,
    feed_forward: FeedForward,
    sum: Vec<f32>,
}

impl HostLanes {
    pub(super) fn new(description: &Description, plan: &Plan) -> Self {
        Self {
            input: Activations::new(1, description.width),
            lists: Vec::with_capacity(2 * description.neurons),
            feed_forward: FeedForward::new(description, 1, plan.summary.threads),
            sum: vec![0.0; description.width],
        }
    }
}

/// The entries that `parts` of a list hold.
fn entries<'a>(lists: &'a [u32], start: usize, parts: &Range<u32>) -> &'a [u32] {
    &lists[start + 1..][entries_in(parts, lists[start] as usize)]
}

pub(super) struct Player<'a> {
    pub gpu: &'a Gpu,
    pub layout: &'a Layout,
    pub store: &'a Store,
    pub pool: &'a Pool,
    pub buffers: &'a Buffers,
    pub feeder: &'a mut Feeder,
    pub host: &'a mut HostLanes,
    pub times: &'a mut HostTimes,
    pub meter: &'a mut Meter,
}

impl Player<'_> {
    pub(super) fn play(mut self, stages: &[Stage], tallied: &[Tallied], pass: &Pass, logits: &mut [f32]) -> Result<()> {
        self.feeder.tokens = pass.tokens;
        self.post(pass)?;
        for (index, stage) in stages.iter().enumerate() {
            let start = Instant::now();
            let spent = match stage {
                Stage::Submit(mailboxes) => {
                    self.feeder.queue_script(self.gpu, mailboxes);
                    // A fill submits once its threads are at work, which keeps the bus busy.
                    if !matches!(stages.get(index + 1), Some(Stage::Fill { .. })) {
                        self.feeder.submit(self.gpu, self.buffers)?;
                    }
                    &mut self.times.submitting
                }
                Stage::Await { words } => self.await_layer(*words).map(|()| &mut self.times.waiting_for_layers)?,
                Stage::Fill { ring, slot, place, listed } => {
                    self.fill(*ring, *slot, *place, listed.as_ref()).map(|()| &mut self.times.staging)?
                }
                Stage::CpuLane { layer } => self.cpu_lane(*layer).map(|()| &mut self.times.cpu_lane)?,
            };
            *spent += start.elapsed().as_secs_f64();
        }

        let start = Instant::now();
        self.feeder.encode_ahead(self.gpu);
        self.feeder.end_pass();
        self.collect(tallied, logits)?;
        self.times.waiting_for_logits += start.elapsed().as_secs_f64();
        self.feeder.timer.as_mut().map_or(Ok(()), |timer| timer.collect(self.gpu))
    }

    fn post(&self, pass: &Pass) -> Result<()> {
        let Pass { position, tokens, threshold, .. } = *pass;
        let batch = Batch { position: position as u32, tokens: tokens as u32, threshold, padding: 0 };
        let parts = [
            (0, bytemuck::bytes_of(&batch)),
            (BATCH_BYTES, bytemuck::cast_slice(pass.rotations)),
            (BATCH_BYTES + self.buffers.get(Work::Rotations).bytes, bytemuck::cast_slice(pass.residual)),
        ];
        self.buffers.mailbox(Work::Inbox).write(self.gpu, |mut out| {
            for (offset, bytes) in parts {
                out.slice(offset..offset + bytes.len()).copy_from_slice(bytes);
            }
        })
    }

    fn await_layer(&mut self, words: usize) -> Result<()> {
        let HostLanes { input, lists, sum, .. } = &mut *self.host;
        self.buffers.mailbox(Work::LaneOutbox).read(self.gpu, |bytes| {
            let (values, rest) = bytes.split_at(4 * sum.len());
            input.set(bytemuck::cast_slice(values), sum.len(), sum.len());
            lists.clear();
            lists.extend_from_slice(bytemuck::cast_slice(&rest[..4 * words]));
        })
    }

    fn fill(&mut self, ring: usize, slot: usize, place: Place, listed: Option<&Listed>) -> Result<()> {
        let Self { gpu, buffers, feeder, .. } = self;
        let listed = listed.map(|it| (entries(&self.host.lists, it.start, &it.parts), it.neuron_bytes));
        let mut submitted = Ok(());
        let mut meanwhile = || {
            submitted = feeder.submit(gpu, buffers);
            feeder.encode_ahead(gpu);
        };
        let staging = buffers.mailbox(Work::Staging(ring));
        let bytes = staging.write(gpu, |out| stage(self.pool, out, self.store.bytes(place), listed, &mut meanwhile))?;
        feeder.queue(gpu.encode_copy(&staging.binding(), &buffers.get(Work::Slot(slot)), bytes), Work::Staging(ring));
        submitted
    }

    fn cpu_lane(&mut self, layer: usize) -> Result<()> {
        let Self { gpu, store, pool, feeder, .. } = self;
        let HostLanes { input, lists, feed_forward, sum } = &mut *self.host;
        let all_units = &self.layout.layers[layer].units;
        let mut meanwhile = || feeder.encode_ahead(gpu);
        sum.fill(0.0);
        let whole = all_units.iter().filter(|units| !units.by_neuron && units.uses(Lane::Cpu));
        run_whole_units((pool, feed_forward), store, whole, input, sum, &mut meanwhile);
        for (index, units) in all_units.iter().enumerate().filter(|(_, units)| units.by_neuron) {
            for share in units.shares.iter().filter(|share| share.lane == Lane::Cpu) {
                let picked = entries(lists, list_start(all_units, index), &share.parts);
                let fired = feed_forward.neurons(pool, store.units(units), picked, input, sum, &mut meanwhile);
                self.meter.add_list(units, Some(Lane::Cpu), picked.len(), fired);
            }
        }
        self.buffers.mailbox(Work::SumInbox).write(gpu, |mut out| out.copy_from_slice(bytemuck::cast_slice(sum)))
    }

    fn collect(&mut self, tallied: &[Tallied], logits: &mut [f32]) -> Result<()> {
        self.buffers.mailbox(Work::Outbox).read(self.gpu, |bytes| {
            let (all_logits, rest) = bytes.split_at(self.buffers.get(Work::Logits).bytes);
            let (tally, energies) = rest.split_at(self.buffers.get(Work::Tally).bytes);
            logits.copy_from_slice(&bytemuck::cast_slice(all_logits)[..logits.len()]);
            for (it, [picked, fired]) in tallied.iter().zip(bytemuck::cast_slice::<_, [u32; 2]>(tally)) {
                let units = &self.layout.layers[it.layer].units[it.units];
                self.meter.add_list(units, it.lane, *picked as usize, *fired as usize);
            }
            for (layer, &[selected, all]) in bytemuck::cast_slice::<_, [f32; 2]>(energies).iter().enumerate() {
                self.meter.add_energy(layer, selected, all);
            }
        })
    }
}
