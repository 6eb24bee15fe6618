//! The expert cache's policy, as `lib/look_up.wgsl` and `group.wgsl` apply it. The CPU back end counts hits by it.
//!
//! An expert's heat is its recent use, and a missed one takes the slot of the coldest.

use crate::plan::routes::{ABSENT, CACHED, COOLING, CacheEntry, HEAT_OF_USE, REUSED, Route, UPLOADED};

fn add_heat(shard: &mut [CacheEntry], routes: &[Route]) {
    for entry in shard.iter_mut() {
        entry.heat -= entry.heat >> COOLING;
    }
    for route in routes {
        shard[route.expert as usize].heat += HEAT_OF_USE;
    }
}

/// The coldest expert that holds a slot and `may_go`.
fn coldest(shard: &[CacheEntry], may_go: impl Fn(usize) -> bool) -> Option<usize> {
    (0..shard.len()).filter(|&it| shard[it].slot != ABSENT && may_go(it)).min_by_key(|&it| shard[it].heat)
}

/// Finds some tokens' experts in a layer's only expert shard, and marks those that are missed as uploaded. Each token has
/// `top_k` of the `routes`.
pub(crate) fn look_up(shard: &mut [CacheEntry], routes: &mut [Route], top_k: usize) {
    for token_routes in routes.chunks(top_k) {
        add_heat(shard, token_routes);
    }
    for choice in 0..routes.len() {
        let expert = routes[choice].expert as usize;
        let was_missed =
            routes[..choice].iter().any(|route| route.expert as usize == expert && route.source == UPLOADED);
        routes[choice].source = match (was_missed, shard[expert].slot) {
            (true, _) => REUSED,
            (false, ABSENT) => UPLOADED,
            (false, _) => CACHED,
        };
        if shard[expert].slot == ABSENT
            && let Some(victim) = coldest(shard, |other| routes.iter().all(|route| route.expert as usize != other))
        {
            shard[expert].slot = std::mem::replace(&mut shard[victim].slot, ABSENT);
        }
        routes[choice].slot = shard[expert].slot;
    }
}

/// Keeps the hottest of the experts that were cached or uploaded in a batch. Each token has `top_k` of the `routes`.
pub(crate) fn warm(shard: &mut [CacheEntry], routes: &[Route], top_k: usize) {
    for token_routes in routes.chunks(top_k) {
        add_heat(shard, token_routes);
    }
    for expert in routes.iter().map(|route| route.expert as usize) {
        if shard[expert].slot == ABSENT
            && let Some(victim) = coldest(shard, |other| (shard[other].heat, other) < (shard[expert].heat, expert))
        {
            shard[expert].slot = std::mem::replace(&mut shard[victim].slot, ABSENT);
        }
    }
}
