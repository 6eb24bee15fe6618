// Groups a batch's routes by expert, with a thread for each, and warms the cache: each expert shard is to keep
// the hottest of the experts that it holds or that the batch uploads.

#import batch
#import ranks
#import shards

#buffer read routes: array<Route> // [token][ROUTE_PITCH]
#buffer write token_ids: array<u32> // [EXPERTS][token_id_pitch] of token * TOP_K + choice
#buffer write expert_batches: array<ExpertBatch>
#param token_id_pitch

const TILE_TOKENS = 32u;

// The chosen experts of a tile of tokens, as [token][TOP_K].
var<workgroup> chosen: array<u32, TILE_TOKENS * TOP_K>;
// For each expert, a bit for each of the tile's tokens that chose it.
var<workgroup> users: array<atomic<u32>, THREADS>;

// Lists an expert's tokens. Returns their number, and its heat after them. Every thread must call it.
fn list_token_ids(id: u32, first_heat: u32) -> vec2<u32> {
    var tokens = 0u;
    var heat = first_heat;
    for (var first = 0u; first < batch.tokens; first += TILE_TOKENS) {
        let count = min(TILE_TOKENS, batch.tokens - first);
        atomicStore(&users[id], 0u);
        workgroupBarrier();
        for (var at = id; at < count * TOP_K; at += THREADS) {
            let expert = routes[(first + at / TOP_K) * ROUTE_PITCH + at % TOP_K].expert;
            chosen[at] = expert;
            atomicOr(&users[expert], 1u << (at / TOP_K));
        }
        workgroupBarrier();
        let own_users = atomicLoad(&users[id]);
        for (var token = 0u; token < count; token++) {
            heat = heated(heat, ((own_users >> token) & 1u) != 0u);
        }
        for (var left = own_users; left != 0u; left &= left - 1u) {
            let start = firstTrailingBit(left) * TOP_K;
            var own = start;
#unroll choice TOP_K
            own = select(own, start + choice, chosen[start + choice] == id);
#end
            token_ids[id * params.token_id_pitch + tokens] = first * TOP_K + own;
            tokens++;
        }
    }
    return vec2(tokens, heat);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32) {
    var own = CacheEntry(ABSENT, 0u);
    if id < EXPERTS {
        own = cache_entries[params.first_cache_entry + id];
        found[id] = own;
    }
    let listed = list_token_ids(id, own.heat);
    let shard = shard_of(min(id, EXPERTS - 1u));
    let is_held = own.slot != ABSENT;
    let may_stay = is_held || listed.x > 0u;

    // Experts that may not stay count as the coldest, and there are never more of them than the shard leaves out.
    var left_out = 0u;
    for (var other = shard.x; other < shard.y; other++) {
        left_out += u32(found[other].slot == ABSENT);
    }
    let stays = rank_of(id, ~select(1u, listed.y + 2u, may_stay), shard) >= left_out;
    let leaves = is_held && !stays;
    let enters = stays && !is_held;
    let leaving_before = rank_of(id, u32(leaves), shard);
    if leaves {
        victims[shard.x + leaving_before] = id;
    }
    let entering_before = rank_of(id, u32(enters), shard);
    let expert_batch = expert_batch_of(id, own.slot);

    if id < EXPERTS {
        var kept_in = ABSENT;
        if enters {
            kept_in = found[victims[shard.x + entering_before]].slot;
        }
        expert_batches[expert_batch] = ExpertBatch(id, listed.x, kept_in, 0u);
        cache_entries[params.first_cache_entry + id] = CacheEntry(select(kept_in, own.slot, stays && is_held), listed.y);
    }
}
