//! A layer of experts on the CPU back end.

use super::state::{Run, State, part};
use crate::Result;
use crate::cpu::{Write, expert_cache, route};
use crate::model::{MAX_EXPERTS, MoeSpec};
use crate::plan::routes::{CacheEntry, Route, UPLOADED};
use crate::plan::{Lane, MoeLayout, Units};
use crate::runner::backend::Pass;
use crate::runner::batch::Segment;

fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

impl Run<'_, '_> {
    pub(super) fn run_moe(&mut self, layer: usize, moe: &MoeLayout, shared: &[Units]) -> Result<()> {
        let width = self.state.hidden_size;
        let State { input, ffn, hidden, routes, cache_entries, block_output, .. } = &mut *self.state;
        let (tokens, MoeSpec { experts, top_k, .. }) = (self.pass.rows.len(), moe.spec);
        let (routes, cache_entries) =
            (&mut routes[..tokens * top_k], &mut cache_entries[moe.first_cache_entry..][..experts]);

        let pitch = self.weights.multiply(&moe.router, input, hidden, Write::Store);
        let scores = hidden.chunks(pitch);
        for (scores, routes) in scores.clone().zip(routes.chunks_mut(top_k)) {
            route(scores, moe.spec, routes);
        }
        if !shared.is_empty() {
            let outputs = &mut block_output[..tokens * width];
            outputs.fill(0.0);
            ffn.run_whole(self.weights, shared.iter(), input, outputs);
            for ((sums, output), scores) in self.pass.residual.chunks_mut(width).zip(outputs.chunks(width)).zip(scores)
            {
                add_scaled(sums, (1.0 + (-scores[experts]).exp()).recip(), output);
            }
        }

        count_reads(&mut self.pass, layer, moe, cache_entries, routes);

        let routes = routes.iter().enumerate().map(|(index, &route)| (index / top_k, route));
        ffn.run_experts(self.weights, moe, routes, input, self.pass.residual)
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
