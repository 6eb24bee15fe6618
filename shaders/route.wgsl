// Chooses each token's experts and weighs them, with a workgroup for a token and a thread for an expert.
// Weights are a softmax or with SIGMOID sigmoids, divided by the sum of the best TOTAL_OVER, if that is not 0.
// With LOOKS_UP one workgroup takes all the tokens, finds their experts in the cache and gives the missed ones slots.
// With GUESSES too, a second workgroup guesses the next mixture's experts.

#import experts
#import ranks

#buffer read scores: array<f32> // [token][score_pitch]: the experts', any guessed layer's, the shared one's
#buffer write routes: array<Route> // [token][ROUTE_PITCH]
#if ADJUSTED
#buffer read adjustments: array<vec2<f32>> // [EXPERTS] of (bias in the choice, factor of the weight)
#endif
#param least_total: f32
#param score_pitch
#param experts
#param shared_score

// The experts' scores, in the order of their choice.
var<workgroup> ranked_scores: array<f32, EXPERTS>;

// Keys order all floats, so that every rank is taken once. A NaN is highest, and so reaches the output.
fn key_of(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(select(bits | 0x80000000u, ~bits, bits >= 0x80000000u), 0xfffffffeu, (bits << 1u) > 0xff000000u);
}

#if GROUP_COUNT
const GROUP_SIZE = EXPERTS / GROUP_COUNT;
const LOWEST = -3.4028234e38;

var<workgroup> biased_scores: array<f32, EXPERTS>;

// Whether this thread's expert lies in one of the best groups. Every thread must call it.
fn is_in_kept_group(id: u32, biased: f32) -> bool {
    workgroupBarrier();
    if id < EXPERTS {
        biased_scores[id] = biased;
    }
    workgroupBarrier();
    let first = min(id, EXPERTS - 1u) / GROUP_SIZE * GROUP_SIZE;
    var best = LOWEST;
    var second = LOWEST;
    for (var expert = first; expert < first + GROUP_SIZE; expert++) {
        second = max(second, min(best, biased_scores[expert]));
        best = max(best, biased_scores[expert]);
    }
#if SIGMOID
    best += second;
#endif
    // A group's experts all have its key, so they take neighbouring ranks.
    return rank_of(id, key_of(best), vec2(0u, params.experts)) < KEPT_GROUPS * GROUP_SIZE;
}
#endif

// The weight of a chosen expert, once the scores have been ranked.
fn weight_of(score: f32) -> f32 {
    var total = 0.0;
#if SIGMOID
    for (var other = 0u; other < TOTAL_OVER; other++) {
        total += ranked_scores[other];
    }
    return select(score / (total + params.least_total), score, TOTAL_OVER == 0u);
#else
    for (var other = 0u; other < TOTAL_OVER; other++) {
        total += exp(ranked_scores[other] - ranked_scores[0]);
    }
    return exp(score - ranked_scores[0]) / total;
#endif
}

fn sigmoid_of(logit: f32) -> f32 {
    return 1.0 / (1.0 + exp(select(-logit, 80.0, -logit > 80.0)));
}

// An expert's standing with one token.
struct Ranked { rank: u32, score: f32, factor: f32 }

// Ranks this thread's expert among those whose scores and adjustments start at `first`. Every thread must call it.
fn rank_expert(id: u32, token: u32, first: u32) -> Ranked {
    var score = scores[token * params.score_pitch + first + min(id, EXPERTS - 1u)];
#if SIGMOID
    score = sigmoid_of(score);
#endif
#if ADJUSTED
    let adjustment = adjustments[first + min(id, EXPERTS - 1u)];
#else
    let adjustment = vec2(0.0, 1.0);
#endif
    var key = key_of(score + adjustment.x);
#if GROUP_COUNT
    key = select(0u, key, is_in_kept_group(id, score + adjustment.x));
#endif
    return Ranked(rank_of(id, key, vec2(0u, params.experts)), score, adjustment.y);
}

// Writes a token's routes as if no expert could be missed, and returns the rank of this thread's expert.
// Every thread must call it.
fn choose(id: u32, token: u32) -> u32 {
    let own = rank_expert(id, token, 0u);
    if id < EXPERTS {
        ranked_scores[own.rank] = own.score;
    }
    workgroupBarrier();

    if id < EXPERTS && own.rank < TOP_K {
        let weight = weight_of(own.score) * own.factor;
        routes[token * ROUTE_PITCH + own.rank] = Route(id, weight, id % params.shard_experts, CACHED);
    }
#if SHARED
    if id == 0u {
#if SHARED_GATE
        routes[token * ROUTE_PITCH + TOP_K].weight = sigmoid_of(scores[token * params.score_pitch + params.shared_score]);
#else
        routes[token * ROUTE_PITCH + TOP_K].weight = 1.0;
#endif
    }
#endif
    return own.rank;
}

#if LOOKS_UP
#import look_up
#else
#param shard_experts
#endif
#if GUESSES
#import guess_experts
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
#if GUESSES
    if workgroup.x == 1u {
        guess_experts(id);
        return;
    }
#endif
#if LOOKS_UP
    look_up_batch(id);
#else
    choose(id, workgroup.y);
#endif
}
