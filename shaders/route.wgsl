// Chooses each token's experts and weighs them, with a workgroup for a token and a thread for an expert.
// With LOOKS_UP one workgroup takes all the tokens, finds their experts in the cache and gives the missed ones slots.

#import experts
#import ranks

#buffer read scores: array<f32> // [token][score_pitch]: the experts', then the shared one's
#buffer write routes: array<Route> // [token][ROUTE_PITCH]
#param score_pitch
#param experts

// The experts' scores, highest first.
var<workgroup> ranked_scores: array<f32, EXPERTS>;

// Keys order all floats, so that every rank is taken once. A NaN is highest, and so reaches the output.
fn key_of(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(select(bits | 0x80000000u, ~bits, bits >= 0x80000000u), 0xfffffffeu, (bits << 1u) > 0xff000000u);
}

// Writes a token's routes as if no expert could be missed, and returns the rank of this thread's expert.
// Every thread must call it.
fn choose(id: u32, token: u32) -> u32 {
    let score = scores[token * params.score_pitch + min(id, EXPERTS - 1u)];
    let rank = rank_of(id, key_of(score), vec2(0u, params.experts));
    if id < EXPERTS {
        ranked_scores[rank] = score;
    }
    workgroupBarrier();

    if id < EXPERTS && rank < TOP_K {
        var total = 0.0;
        for (var other = 0u; other < SOFTMAX_OVER; other++) {
            total += exp(ranked_scores[other] - ranked_scores[0]);
        }
        let weight = exp(score - ranked_scores[0]) / total;
        routes[token * ROUTE_PITCH + rank] = Route(id, weight, id % params.shard_experts, CACHED);
    }
#if SHARED
    if id == 0u {
        let gate = scores[token * params.score_pitch + EXPERTS];
        routes[token * ROUTE_PITCH + TOP_K].weight = 1.0 / (1.0 + exp(select(-gate, 80.0, -gate > 80.0)));
    }
#endif
    return rank;
}

#if LOOKS_UP
#import look_up

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32) {
    look_up_batch(id);
}
#else
#param shard_experts

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    choose(id, workgroup.y);
}
#endif
