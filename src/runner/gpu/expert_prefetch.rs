//! Records how a mixture guesses the next one's experts, so that a missed one starts over the bus before it is chosen.

use super::recorder::Recorder;
use crate::gpu::Call;
use crate::gpu::kernels::{Prefetch, Tokens};
use crate::plan::{BufferId, Lane, Layout, MoeLayout, Workspace, WorkspaceShape};

/// The most bytes of an expert that are prefetched. No layer of a model that needs a cache takes long enough for more.
const MOST_BYTES: usize = 4 << 20;

/// The mixture that a layer prefetches for: one whose experts the direct lane brings, from one binding.
fn prefetched_by(layout: &Layout, layer: usize) -> Option<&MoeLayout> {
    layout
        .guessed_by(layer)
        .filter(|next| next.lane == Lane::Direct && next.uses(Lane::Direct) && next.shards.len() == 1)
}

pub(super) fn declare(workspace: &mut Workspace, &WorkspaceShape { layout, prefetches, .. }: &WorkspaceShape) {
    for next in (0..layout.layers.len()).filter(|_| prefetches).filter_map(|layer| prefetched_by(layout, layer)) {
        for turn in 0..2 {
            workspace.need(BufferId::Prefetched(turn), 16 + next.rows.bytes().min(MOST_BYTES));
        }
    }
}

impl Recorder<'_> {
    /// Records a layer's `route`, which has a look-up, with any guesses. Returns what has been prefetched for the layer itself.
    pub(super) fn route_and_guess(&mut self, layer: usize, route: Call) -> Option<Prefetch> {
        let (arrived, next) = (self.graph.guessed_expert.take(), self.prefetch_for_next(layer));
        if next.is_some() || self.plan.layout.guessed_by(layer).is_some_and(MoeLayout::is_on_disk) {
            self.graph.push(self.kernels.with_guesses(route, next.as_ref().map(|next| &next.buffer)));
        } else {
            self.graph.push(route);
        }
        self.graph.guessed_expert = next;
        arrived
    }

    /// Several rows would each guess their own, and keep the bus busy with misses for longer, so only one token prefetches.
    fn prefetch_for_next(&self, layer: usize) -> Option<Prefetch> {
        let next = prefetched_by(&self.plan.layout, layer).filter(|_| self.kernels.tokens == Tokens::ONE)?;
        let rates = self.plan.hand_over.as_ref()?.rates;
        Some(Prefetch {
            buffer: self.buffers.find(BufferId::Prefetched(next.first_cache_entry / next.experts() % 2))?,
            host_copy: self.store.binding(next.shards[0].host_copy?)?,
            expert_bytes: next.rows.bytes(),
            bus_share: rates.direct?.alone / rates.vram,
            chunks: 0,
        })
    }
}
