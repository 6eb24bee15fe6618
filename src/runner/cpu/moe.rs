//! A layer of experts on the CPU back end.

use super::state::{Run, State, part};
use crate::Result;
use crate::cpu::{Write, add_scaled, add_to_each, expert_cache, route, sigmoid};
use crate::model::{MAX_EXPERTS, MoeSpec, NormSpec, SharedJoin};
use crate::plan::routes::{CacheEntry, Route, UPLOADED};
use crate::plan::{GEMV_TOKENS, Lane, MoeLayout, Units};
use crate::runner::backend::Pass;
use crate::runner::batch::Segment;

impl Run<'_, '_> {
    /// `norm` is the kind of any norm that the router has to itself.
    pub(super) fn run_moe(&mut self, layer: usize, norm: NormSpec, moe: &MoeLayout, shared: &[Units]) -> Result<()> {
        let (pitch, width) = (self.score_experts(norm, moe), self.state.hidden_size);
        let State { input, ffn, hidden, routes, cache_entries, block_output, routed_output, .. } = &mut *self.state;
        let (tokens, MoeSpec { experts, top_k, .. }) = (self.pass.rows.len(), moe.spec);
        let (routes, cache_entries) =
            (&mut routes[..tokens * top_k], &mut cache_entries[moe.first_cache_entry..][..experts]);

        let (scores, adjustments) = (hidden.chunks(pitch), moe.vectors.adjustments.as_ref().map(|it| &*it.values));
        for (scores, routes) in scores.clone().zip(routes.chunks_mut(top_k)) {
            route(scores, moe.spec, adjustments, routes);
        }
        if let Some(next) = self.pass.plan.layout.guessed_by(layer).filter(|_| tokens <= GEMV_TOKENS) {
            let guesses = scores.clone().take(tokens).flat_map(|scores| {
                let mut guesses = [Route::default(); MAX_EXPERTS];
                route(
                    &scores[experts..],
                    moe.spec,
                    adjustments.map(|both| &both[2 * experts..]),
                    &mut guesses[..top_k],
                );
                guesses.into_iter().take(top_k).map(|guess| guess.expert)
            });
            self.weights.store.read_ahead(next, guesses);
        }
        if !shared.is_empty() {
            let outputs = &mut block_output[..tokens * width];
            outputs.fill(0.0);
            ffn.run_whole(self.weights, shared.iter(), input, outputs);
            for ((sums, output), scores) in self.pass.residual.chunks_mut(width).zip(outputs.chunks(width)).zip(scores)
            {
                let gate = if moe.spec.shared_join == SharedJoin::Gated { sigmoid(scores[pitch - 1]) } else { 1.0 };
                add_scaled(sums, gate, output);
            }
        }

        count_reads(&mut self.pass, layer, moe, cache_entries, routes);

        let mut out = &mut *self.pass.residual;
        if moe.vectors.branch_norms.is_some() {
            out = &mut routed_output[..tokens * width];
            out.fill(0.0);
        }
        let routes = routes.iter().enumerate().map(|(index, &route)| (index / top_k, route));
        ffn.run_experts(self.weights, moe, routes, input, out)
    }

    /// Leaves the router's logits in the hidden rows, and returns their pitch.
    fn score_experts(&mut self, norm: NormSpec, moe: &MoeLayout) -> usize {
        let State { hidden_size, input, passing_input, hidden, .. } = &mut *self.state;
        let mut input = &*input;
        if let Some(norms) = &moe.vectors.branch_norms {
            passing_input.set_normalised(self.pass.residual, *hidden_size, &norms.router.values, norm);
            input = passing_input;
        }
        let pitch = self.weights.multiply(&moe.router, input, hidden, Write::Store);
        if let Some(bias) = &moe.vectors.router_bias {
            add_to_each(&mut hidden[..input.tokens() * pitch], &bias.values);
        }
        pitch
    }
}

/// Moves the cache of experts on as a GPU would, and counts what the decoded rows read.
fn count_reads(pass: &mut Pass, layer: usize, moe: &MoeLayout, cache: &mut [CacheEntry], routes: &mut [Route]) {
    let top_k = moe.spec.top_k;
    let mut is_read = [false; MAX_EXPERTS];
    for Segment { rows, .. } in pass.segments {
        let routes = &mut routes[part(rows, top_k)];
        if !pass.rows[rows.start].is_decoded {
            expert_cache::warm(cache, routes, top_k);
            continue;
        }
        for routes in routes.chunks_mut(top_k) {
            expert_cache::look_up(cache, routes, top_k);
            let missed = routes.iter().filter(|route| route.source == UPLOADED).count();
            pass.meter.add_experts(layer, moe, 1, [0, missed]);
            for route in routes {
                if std::mem::replace(&mut is_read[route.expert as usize], true) {
                    pass.meter.share_expert(moe, (route.source == UPLOADED).then_some(Lane::Cpu));
                }
            }
        }
    }
}
