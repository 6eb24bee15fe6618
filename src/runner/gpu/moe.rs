//! Records a layer of experts: route, upload what is missed, run, and combine in a fixed order.

use std::ops::Range;

use super::buffers::selection_words;
use super::ffn::DenseBlock;
use super::graph::Stage;
use super::recorder::{Needs, Recorder};
use crate::gpu::kernels::{Epilogue, ExpertWork, Experts, FloatRows, LookUp, Mask, Prefetch};
use crate::model::{Ffn, MoeSpec, NormSpec};
use crate::plan::routes::{CacheEntry, ExpertBatch};
use crate::plan::{BufferId, GEMV_TOKENS, InputSlot, Lane, MoeLayout, PITCH, Workspace, WorkspaceShape};

fn route_bytes(spec: MoeSpec) -> usize {
    4 * selection_words(Ffn::Moe(spec))
}

fn token_id_bytes(spec: MoeSpec, chunk: usize) -> usize {
    4 * spec.experts * chunk.next_multiple_of(4)
}

pub(super) fn declare_activations(needs: &mut Needs, spec: MoeSpec) {
    needs.hidden(2 * spec.experts + 1);
    needs.hidden(spec.top_k * spec.expert.ffn_size);
    needs.input(InputSlot::Hidden, spec.top_k, spec.expert.ffn_size);
    needs.floats(BufferId::Queries, spec.top_k * needs.hidden_size);
    needs.workspace.need(BufferId::Routes, needs.chunk * route_bytes(spec));
    needs.workspace.need(BufferId::TokenIds, token_id_bytes(spec, needs.chunk));
    if spec.shared.is_some() {
        needs.floats(BufferId::BlockOutput, needs.hidden_size);
    }
}

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { layout, .. }: &WorkspaceShape) {
    workspace.need(BufferId::Misses, 8 * layout.layers.len());
    for moe in layout.moe_layers() {
        workspace.need(BufferId::CacheEntries, (moe.first_cache_entry + moe.experts()) * size_of::<CacheEntry>());
        for buffer in [BufferId::ExpertBatches, BufferId::LaneReadBack] {
            workspace.need(buffer, moe.experts() * size_of::<ExpertBatch>());
        }
        for shard in moe.shards.iter().filter(|shard| shard.slots == 0 && moe.fill_share > 0) {
            workspace.need(BufferId::PassingExperts, moe.spec.top_k.min(shard.experts.len()) * moe.rows.bytes());
        }
    }
}

impl Recorder<'_> {
    /// `shared` has no units unless a shared expert is to run here. `norm` is the kind of any norm that the router has to itself.
    pub(super) fn record_moe(&mut self, moe: &MoeLayout, norm: NormSpec, shared: &DenseBlock) {
        let layer = shared.layer;
        let work = self.expert_work(layer, moe);
        let (is_few, uses) = (!self.kernels.tokens.is_many(), |lane| moe.uses(lane));
        let waits = is_few && (uses(Lane::Staged) || uses(Lane::Cpu));

        if waits {
            self.post_input();
        }
        let scores = self.score_experts(moe, norm);
        let is_apart = moe.vectors.branch_norms.is_some();
        let output = self.stream_rows(if is_apart { BufferId::RoutedOutput } else { BufferId::Residual });
        let group_tokens = moe.tokens_at_once();
        if !is_few {
            self.graph.push(self.kernels.route(&scores, None, &work));
            self.stream_experts(moe, shared, &work);
            self.graph.push(self.kernels.combine(&output, None, &work));
            return;
        }

        let looks_up = moe.can_miss() || moe.guessed_layer.is_some();
        let look_up = LookUp { fill_share: moe.fill_share, group_tokens: group_tokens.min(GEMV_TOKENS) };
        let prefetched = self.route_and_guess(layer, self.kernels.route(&scores, looks_up.then_some(look_up), &work));
        if waits {
            let pitch = 32 * selection_words(Ffn::Moe(moe.spec));
            self.post_to_host(Some(&Mask { bits: work.routes.clone(), pitch, first_neuron: 0 }));
        }
        self.record_dense(shared);
        if uses(Lane::Staged) {
            self.graph.on_host(Stage::Await { layer });
        }
        for first in (0..self.rows()).step_by(group_tokens) {
            for shard in 0..moe.shards.len() {
                let tokens = first..self.rows().min(first + group_tokens);
                self.run_routes(moe, shard, tokens, prefetched.as_ref(), &work);
            }
        }
        if waits && !uses(Lane::Staged) {
            self.graph.on_host(Stage::Await { layer });
        }
        let cpu_sum = uses(Lane::Cpu).then(|| self.run_on_cpu(layer, Vec::new()));
        self.graph.push(self.kernels.combine(&output, cpu_sum.as_ref(), &work));
    }

    /// Returns where the router's logits lie.
    fn score_experts(&mut self, moe: &MoeLayout, norm: NormSpec) -> FloatRows {
        let (scores, mut slot) = (self.hidden(moe.scored_experts() + 1), InputSlot::Stream);
        if let Some(norms) = &moe.vectors.branch_norms {
            slot = InputSlot::Hidden;
            let (norm, input) = (self.norm(&norms.router, norm), self.input(slot, self.config.hidden_size));
            self.graph.push(self.kernels.make_input(&self.residual(), &norm, &input));
        }
        self.multiply("router", &moe.router, moe.vectors.router_bias.as_ref(), slot, Epilogue::Store(&scores));
        scores
    }

    pub(super) fn expert_work(&self, layer: usize, moe: &MoeLayout) -> ExpertWork {
        let (spec, hidden_size) = (moe.spec, self.config.hidden_size);
        let row_for_each_choice = |buffer, columns: usize| FloatRows {
            rows: self.per_token(buffer, 4 * spec.top_k * columns),
            columns,
            pitch: columns,
        };
        let joins_shared = spec.shared.is_some() && moe.vectors.branch_norms.is_none();
        ExpertWork {
            spec,
            rows: moe.rows,
            layer,
            first_cache_entry: moe.first_cache_entry,
            shard_experts: moe.shards[0].experts.len(),
            routes: self.per_token(BufferId::Routes, route_bytes(spec)),
            cache_entries: self.buffers.get(BufferId::CacheEntries),
            expert_batches: self.buffers.get(BufferId::ExpertBatches).slice(0, spec.experts * size_of::<ExpertBatch>()),
            token_ids: self.buffers.get(BufferId::TokenIds).slice(0, token_id_bytes(spec, self.plan.pace.chunk)),
            misses: self.buffers.get(BufferId::Misses),
            hidden: row_for_each_choice(BufferId::Hidden, spec.expert.ffn_size),
            outputs: row_for_each_choice(BufferId::Queries, hidden_size),
            shared_output: joins_shared.then(|| self.stream_rows(BufferId::BlockOutput).rows),
            adjustments: moe.vectors.adjustments.as_ref().map(|vector| self.vector(vector)),
            biases: moe.vectors.expert_biases.as_ref().map(|vector| self.vector(vector)),
        }
    }

    pub(super) fn run_experts(&mut self, experts: &Experts, work: &ExpertWork) {
        let passing = self.input(InputSlot::Hidden, work.spec.top_k * work.hidden.columns.next_multiple_of(PITCH));
        for call in self.kernels.experts(experts, &self.stream(), &passing, work) {
            self.graph.push(call);
        }
    }

    /// Runs those of some tokens' experts that are in a shard and not left to the host.
    fn run_routes(
        &mut self,
        moe: &MoeLayout,
        index: usize,
        tokens: Range<usize>,
        prefetched: Option<&Prefetch>,
        work: &ExpertWork,
    ) {
        let shard = &moe.shards[index];
        let host_copy = shard.host_copy.filter(|_| moe.fill_share > 0);
        if host_copy.is_none() && shard.cache.is_none() {
            return;
        }
        if host_copy.is_some() && moe.lane == Lane::Staged {
            self.graph.on_host(Stage::UploadMissed { layer: work.layer, shard: index, tokens: tokens.clone() });
        }
        let host_copy =
            host_copy.filter(|_| moe.lane == Lane::Direct).and_then(|host_copy| self.store.binding(host_copy));
        self.graph.bus_bytes += host_copy.as_ref().map_or(0, |_| tokens.len() * work.spec.top_k * work.rows.bytes());
        let place = self.buffers.expert_slots(self.store, shard);
        self.run_experts(
            &Experts { place, range: shard.experts.clone(), tokens, host_copy, prefetched: prefetched.cloned() },
            work,
        );
    }
}
