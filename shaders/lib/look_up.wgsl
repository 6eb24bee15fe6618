// Finds a batch's experts in a layer's cache, with a thread for each expert. The tokens go in groups whose experts
// all fit in the cache at once. A group's missed experts are each brought once, and the groups run in this order.

#import batch
#import shards

#buffer write misses: array<vec2<u32>> // [layer] of (experts uploaded, experts left to the host)
#param layer
#param fill_share
#param group_tokens

// For each route of the group: its expert, if that is missed and no earlier route has it, or else ABSENT.
var<workgroup> first_misses: array<u32, GEMV_TOKENS * TOP_K>;

fn has_slots(shard: vec2<u32>) -> bool {
    var other = shard.x;
    while other + 1u < shard.y && found[other].slot == ABSENT {
        other++;
    }
    return found[other].slot != ABSENT;
}

// Routes the tokens from `first` up to `end`, and returns their part of the `misses`. Every thread must call it.
fn look_up_group(id: u32, first: u32, end: u32) -> vec2<u32> {
    let shard = shard_of(min(id, EXPERTS - 1u));
    var own = CacheEntry(ABSENT, 0u);
    if id < EXPERTS {
        own = found[id];
    }
    var ranks: array<u32, GEMV_TOKENS>;
    var first_route = ABSENT;
    for (var token = 0u; token < end - first; token++) {
        let rank = select(ABSENT, choose(id, first + token), id < EXPERTS);
        ranks[token] = rank;
        own.heat = heated(own.heat, rank < TOP_K);
        if rank < TOP_K {
            first_misses[token * TOP_K + rank] = select(ABSENT, id, own.slot == ABSENT && first_route == ABSENT);
            first_route = min(first_route, token * TOP_K + rank);
        }
    }
    workgroupBarrier();

    // Three counts of missed experts: all, those routed to before this one, and those of the latter in its shard.
    var missed = vec3(0u);
    for (var route = 0u; route < (end - first) * TOP_K; route++) {
        let other = first_misses[route];
        let is_earlier = route < first_route;
        let counts = vec3(true, is_earlier, is_earlier && other >= shard.x && other < shard.y);
        missed += select(vec3(0u), vec3<u32>(counts), other != ABSENT);
    }
    // The rounding varies, so that the share holds over time though a layer has only a miss or two.
    let rounding = (batch.rows[first].position * ROUNDING_STEP + params.first_cache_entry) % WHOLE_SHARE;
    let fills = (missed.x * params.fill_share + rounding) / WHOLE_SHARE;

    let may_go = own.slot != ABSENT && first_route == ABSENT;
    let colder = rank_of(id, select(0u, ~own.heat - 1u, may_go), shard);
    if may_go {
        victims[shard.x + colder] = id;
    }
    workgroupBarrier();

    var slot = own.slot;
    var source = CACHED;
    var victim = ABSENT;
    if first_route != ABSENT && own.slot == ABSENT {
        if missed.y >= fills {
            source = ON_HOST;
        } else if has_slots(shard) {
            source = UPLOADED;
            victim = victims[shard.x + missed.z];
            slot = found[victim].slot;
        } else {
            source = UPLOADED;
            slot = missed.z;
        }
    }
    for (var token = 0u; token < end - first; token++) {
        if ranks[token] < TOP_K {
            let at = (first + token) * ROUTE_PITCH + ranks[token];
            routes[at].slot = slot;
            routes[at].source = source;
            source = select(source, REUSED, source == UPLOADED);
        }
    }
    workgroupBarrier();

    if id < EXPERTS {
        found[id].heat = own.heat;
    }
    if victim != ABSENT {
        found[victim].slot = ABSENT;
        found[id].slot = slot;
    }
    workgroupBarrier();
    return vec2(fills, missed.x - fills);
}

fn look_up_batch(id: u32) {
    if id < EXPERTS {
        found[id] = cache_entries[params.first_cache_entry + id];
    }
    var missed = vec2(0u);
    for (var first = 0u; first < batch.tokens; first += params.group_tokens) {
        missed += look_up_group(id, first, min(first + params.group_tokens, batch.tokens));
    }
    if id < EXPERTS {
        cache_entries[params.first_cache_entry + id] = found[id];
    }
    if id == 0u {
        misses[params.layer] = missed;
    }
}
