// Guesses the next mixture's experts from its router's scores for this layer's input, with a thread for each expert.
// No guess reaches a result: it only says what to fetch early.

#if PREFETCHED_GUESS
#buffer write next_prefetched: array<vec4<u32>> // see prefetch.wgsl
#endif

// This thread's expert, or in SPOILT_PERCENT of the calls another one.
fn spoilt(id: u32, token: u32) -> u32 {
#if SPOILT_PERCENT
    var hash = (batch.rows[token].position * 0x9e3779b9u) ^ ((params.first_cache_entry + id) * 0x85ebca6bu);
    hash = (hash ^ (hash >> 15u)) * 0xc2b2ae35u;
    hash ^= hash >> 13u;
    if hash % 100u < SPOILT_PERCENT {
        return (id + 1u + hash / 100u % max(EXPERTS - 1u, 1u)) % EXPERTS;
    }
#endif
    return id;
}

// Every thread must call it.
fn guess_experts(id: u32) {
    let is_absent = cache_entries[params.first_cache_entry + EXPERTS + min(id, EXPERTS - 1u)].slot == ABSENT;
    for (var token = 0u; token < batch.tokens; token++) {
        let rank = rank_expert(id, token, EXPERTS).rank;
        let is_guessed = id < EXPERTS && rank < TOP_K;
        if is_guessed {
            let source = select(CACHED, UPLOADED, is_absent);
            routes[token * ROUTE_PITCH + FIRST_GUESS + rank] = Route(spoilt(id, token), 0.0, ABSENT, source);
        }
#if PREFETCHED_GUESS
        // The bus has time for part of one expert, so that is the missed one with the best score.
        let key = select(0u, TOP_K - rank, is_guessed && is_absent);
        let place = rank_of(id, key, vec2(0u, params.experts));
        if id < EXPERTS && place == 0u {
            next_prefetched[0].x = select(ABSENT, spoilt(id, token), key > 0u);
        }
#endif
    }
}
