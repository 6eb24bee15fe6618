//! Records the experts of a prompt: the cached ones run first, and then the others pass through the slots in runs.

use std::ops::{Range, RangeInclusive};

use super::ffn::DenseBlock;
use super::graph::Stage;
use super::recorder::Recorder;
use crate::gpu::kernels::{ExpertWork, Experts, Moving};
use crate::gpu::{Amount, Binding, Call, Command};
use crate::model::MoeSpec;
use crate::plan::{BufferId, ExpertShard, MAX_CHUNK, MoeLayout, Tier, Units};

/// The tokens for each expert, on average, from which a batch is taken to use nearly all of them.
const CROWDED: usize = 8;

fn crowded_tokens(spec: MoeSpec) -> usize {
    CROWDED * spec.experts / spec.top_k
}

/// Some experts that the cache lacks, in a slot.
struct Run<'a> {
    shard: &'a ExpertShard,
    expert_batches: Range<usize>,
    slot: usize,
    place: Binding,
}

impl Recorder<'_> {
    pub(super) fn stream_experts(&mut self, moe: &MoeLayout, shared: &DenseBlock, work: &ExpertWork) {
        let mut awaits_batches = moe.host_copies().any(|host_copy| host_copy.tier != Tier::Pinned);
        // A cold shared expert would take the slots in between.
        let starts_early = !awaits_batches && shared.units.iter().all(Units::is_hot);
        let mut early_run = if starts_early { self.prefetch_before_routing(moe, work) } else { None };

        self.graph.push(self.kernels.group(work));
        self.graph.fence();
        if awaits_batches {
            let to = self.buffers.get(BufferId::LaneReadBack).slice(0, work.expert_batches.bytes);
            self.graph.push(Command::Copy { from: work.expert_batches.clone(), to, amount: Amount::Whole });
            self.graph.hand_over(BufferId::LaneReadBack);
        }
        self.record_dense(shared);
        for (index, shard) in moe.shards.iter().enumerate() {
            let cache = shard.cache.filter(|_| !self.borrows(shard)).and_then(|it| self.store.binding(it));
            if let Some(place) = &cache {
                self.run_expert_batches(place, shard.experts.start..shard.experts.start + shard.slots, work);
            }
            if shard.host_copy.is_some() && std::mem::take(&mut awaits_batches) {
                self.graph.on_host(Stage::AwaitExpertBatches { layer: work.layer });
            }
            for expert_batches in self.cut_into_runs(shard, work) {
                let run = match early_run.take() {
                    Some(run) => self.finish_early_run(run, work),
                    None => self.fetch_run(self.next_run(shard, expert_batches, work), index, work),
                };
                self.run_expert_batches(&run.place, run.expert_batches.clone(), work);
                if let Some(cache) = &cache {
                    self.graph.push(self.move_run(Moving::IntoCache(cache), &run, work));
                }
            }
        }
        // The next layer's early run rewrites the expert batches.
        self.graph.fence();
    }

    /// Whether this program uses a shard's slots for its activations.
    fn borrows(&self, shard: &ExpertShard) -> bool {
        !self.loans.is_empty() && shard.cache.is_some_and(|cache| self.plan.layout.lends(cache))
    }

    /// Weights' bits would read as NaN, so the borrowed buffers start as zero, as the workspace's own do.
    pub(super) fn take_loans(&mut self) {
        for loan in self.loans {
            self.graph.push(Command::Clear(self.store.binding(loan.place).expect("a loan lies in VRAM")));
        }
    }

    /// Refills the borrowed slots with the experts that the cache's entries now name.
    pub(super) fn repay_loans(&mut self) {
        for (index, layer) in self.plan.layout.layers.iter().enumerate() {
            let Some(moe) = &layer.moe else { continue };
            for shard in &moe.shards {
                if self.borrows(shard) {
                    self.refill(shard, &self.expert_work(index, moe));
                }
            }
        }
    }

    fn refill(&mut self, shard: &ExpertShard, work: &ExpertWork) {
        let (host_copy, first_expert) = (&self.pinned_copy(shard).expect("it is pinned"), shard.experts.start);
        let (moving, slots) = (
            Moving::FromHost { host_copy, first_expert, tokens: 1..=MAX_CHUNK },
            self.buffers.expert_slots(self.store, shard),
        );
        // The first expert batches of a shard are those of its slots, in order.
        self.graph.push(self.kernels.order_experts(work));
        let call = self.kernels.move_experts(moving, &slots, first_expert, 0..slots.bytes, work);
        self.graph.push(call.labelled("refill experts"));
        self.graph.submit();
    }

    /// The expert batches of each run of a shard.
    fn cut_into_runs(&self, shard: &ExpertShard, work: &ExpertWork) -> Vec<Range<usize>> {
        if shard.host_copy.is_none() {
            return Vec::new();
        }
        let cached = if self.borrows(shard) { 0 } else { shard.slots };
        let (absent, end) = (shard.experts.start + cached, shard.experts.end);
        let length = self.slot_bytes() / work.rows.bytes();
        (absent..end).step_by(length).map(|first| first..end.min(first + length)).collect()
    }

    fn next_run<'a>(&self, shard: &'a ExpertShard, expert_batches: Range<usize>, work: &ExpertWork) -> Run<'a> {
        let slot = self.graph.next_slot();
        let place = self.buffers.get(BufferId::Slot(slot)).slice(0, expert_batches.len() * work.rows.bytes());
        Run { shard, expert_batches, slot, place }
    }

    /// A crowded batch uploads the layer's whole first run beside the mixer, where the bus would otherwise idle.
    fn prefetch_before_routing<'a>(&mut self, moe: &'a MoeLayout, work: &ExpertWork) -> Option<Run<'a>> {
        if self.rows() < crowded_tokens(moe.spec) {
            return None;
        }
        let shard = moe.shards.iter().find(|shard| shard.host_copy.is_some())?;
        let run = self.next_run(shard, self.cut_into_runs(shard, work).first()?.clone(), work);
        self.graph.push_before_prefetch(self.kernels.order_experts(work));
        self.prefetch_run(&run, crowded_tokens(moe.spec)..=MAX_CHUNK, work);
        Some(run)
    }

    /// Any other batch uploads only those experts of that run which it uses, once it knows them.
    fn finish_early_run<'a>(&mut self, run: Run<'a>, work: &ExpertWork) -> Run<'a> {
        let (host_copy, tokens) =
            (self.pinned_copy(run.shard).expect("it is pinned"), 1..=crowded_tokens(work.spec) - 1);
        let moving = Moving::FromHost { host_copy: &host_copy, first_expert: run.shard.experts.start, tokens };
        self.graph.push(self.move_run(moving, &run, work));
        run
    }

    /// Uploads the experts of a `run` that the batch uses. `shard` is the index of its shard.
    fn fetch_run<'a>(&mut self, run: Run<'a>, shard: usize, work: &ExpertWork) -> Run<'a> {
        if self.pinned_copy(run.shard).is_some() {
            self.prefetch_run(&run, 1..=MAX_CHUNK, work);
        } else {
            let (expert_batches, slot) = (run.expert_batches.clone(), run.slot);
            self.graph.fill_by(Stage::UploadExpertBatches { layer: work.layer, shard, expert_batches, slot });
        }
        run
    }

    fn pinned_copy(&self, shard: &ExpertShard) -> Option<Binding> {
        self.store.binding(shard.host_copy?)
    }

    /// Uploads a pinned run beside the calls before it, for a batch with such a number of `tokens`.
    fn prefetch_run(&mut self, run: &Run, tokens: RangeInclusive<usize>, work: &ExpertWork) {
        let (host_copy, first_expert) = (&self.pinned_copy(run.shard).expect("it is pinned"), run.shard.experts.start);
        self.graph.prefetch(run.place.bytes, |bytes| {
            let moving = Moving::FromHost { host_copy, first_expert, tokens: tokens.clone() };
            self.kernels.move_experts(moving, &run.place, run.expert_batches.start, bytes, work)
        });
    }

    fn move_run(&self, moving: Moving, run: &Run, work: &ExpertWork) -> Call {
        self.kernels.move_experts(moving, &run.place, run.expert_batches.start, 0..run.place.bytes, work)
    }

    fn run_expert_batches(&mut self, place: &Binding, range: Range<usize>, work: &ExpertWork) {
        self.run_experts(
            &Experts { place: place.clone(), range, tokens: 0..self.rows(), host_copy: None, prefetched: None },
            work,
        );
    }
}
