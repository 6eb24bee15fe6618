// Causal attention for up to four QUERIES, which are heads of one token that share a key/value head, with a running
// softmax. The context is split over the grid's z, and `gemv_input` merges the splits. Sparse attention takes a prompt in
// this way too, since each token sees other positions, but UNSPLIT.

#import batch
#import cache
#import threads
#import splits
#import tree
#import window

#buffer read queries: array<vec4<f32>> // [token][HEADS][HEAD_SIZE / 4]
#buffer write out: array<vec4<f32>> // [token][HEADS][SPLITS][VALUE_SIZE / 4]
#buffer write split_weights: array<vec2<f32>> // [token][HEADS][SPLITS] of (top score, sum of weights)
#param score_scale: f32

// Scores: KEY_TEAM threads share a position. Values: a thread owns a chunk of every VALUE_STEPth position.
const KEY_TEAM = THREADS / POSITION_TILE;
const VALUE_CHUNKS = VALUE_SIZE / 8u;
const VALUE_STEP = THREADS / VALUE_CHUNKS;
const LOWEST = -3e38;

var<workgroup> scaled_queries: array<array<vec4<f32>, 2u * CHUNKS>, QUERIES>;
var<workgroup> tile_weights: array<vec4<f32>, POSITION_TILE>;
var<workgroup> outputs_of_threads: array<array<vec4<f32>, THREADS>, 2>;

// One thread's part of every query's score for one key.
fn partial_scores(key: u32, member: u32) -> vec4<f32> {
    var scores = vec4(0.0);
#unroll step KEY_STEPS
    let chunk = min(step * KEY_TEAM + member, CHUNKS - 1u);
    let values = widen(fetch_cached(key, chunk));
#unroll query QUERIES
    let low = dot(values[0], scaled_queries[query][2u * chunk]);
    let high = dot(values[1], scaled_queries[query][2u * chunk + 1u]);
    scores[query] += select(0.0, low + high, step * KEY_TEAM + member < CHUNKS);
#end
#end
    return scores;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let id = thread_id(thread);
    let token = workgroup.y;
    let row = attending_row(token);
    let first_head = workgroup.x * QUERIES;
    let begin = first_visible(row.position) + workgroup.z * split_span(row.position);
    let end = min(begin + split_span(row.position), row.position + 1u);
    if begin >= end {
        return;
    }
    let key_head = first_head / (HEADS / KV_HEADS);
    let value_head = key_head + FIRST_VALUE_HEAD;
    var next_tile = tile_at(row.page_table, begin, end - 1u);

    for (var four = id; four < 2u * CHUNKS; four += THREADS) {
#unroll query QUERIES
        let at = (token * HEADS + first_head + query) * 2u * CHUNKS + four;
        scaled_queries[query][four] = queries[at] * params.score_scale;
#end
    }
    workgroupBarrier();

    var top = vec4(LOWEST);
    var own_weights = vec4(0.0);
    var totals: array<Eight, QUERIES>;
    for (var start = begin; start < end; start += POSITION_TILE) {
        // Pages are looked up a step ahead, so that no load of a key or a value waits for them.
        let tile = next_tile;
        next_tile = tile_at(row.page_table, start + POSITION_TILE, end - 1u);
        // Loaded first, to arrive while the scores are computed.
        var tile_values: array<vec4<u32>, VALUE_STEPS>;
#unroll step VALUE_STEPS
        let in_tile = min(step * VALUE_STEP + id / VALUE_CHUNKS, POSITION_TILE - 1u);
        tile_values[step] = fetch_cached(head_in(tile, value_head, in_tile), id % VALUE_CHUNKS);
#end

        let position = start + id / KEY_TEAM;
#if TREES
        let visible = position < end && !is_masked(row.mask, row.position - position);
#else
        let visible = position < end;
#endif
        let partial = partial_scores(head_in(tile, key_head, id / KEY_TEAM), id % KEY_TEAM);
        let scores = select(vec4(LOWEST), reduce(thread, partial, KEY_TEAM, SUM), visible);
        let new_top = max(top, reduce(thread, scores, THREADS, MAX));
        let kept = exp(top - new_top);
        top = new_top;
        own_weights *= kept;
        if id % KEY_TEAM == 0u {
            let weights = select(vec4(0.0), exp(scores - top), visible);
            own_weights += weights;
            tile_weights[id / KEY_TEAM] = weights;
        }
        workgroupBarrier();

#unroll query QUERIES
        totals[query] *= kept[query];
#end
#unroll step VALUE_STEPS
        let in_tile = step * VALUE_STEP + id / VALUE_CHUNKS;
        let weights = select(vec4(0.0), tile_weights[min(in_tile, POSITION_TILE - 1u)], in_tile < POSITION_TILE);
        let value = widen(tile_values[step]);
#unroll query QUERIES
        totals[query] += value * weights[query];
#end
#end
    }

    let weight_sums = reduce(thread, own_weights, THREADS, SUM);
#unroll query QUERIES
    let output = (token * HEADS + first_head + query) * SPLITS + workgroup.z;
    workgroupBarrier();
    outputs_of_threads[0][id] = totals[query][0];
    outputs_of_threads[1][id] = totals[query][1];
    workgroupBarrier();
    for (var four = id; four < 2u * VALUE_CHUNKS; four += THREADS) {
        var total = vec4(0.0);
        for (var other = 0u; other < VALUE_STEP; other++) {
            total += outputs_of_threads[four % 2u][other * VALUE_CHUNKS + four / 2u];
        }
#if UNSPLIT
        total /= weight_sums[query];
#endif
        out[output * 2u * VALUE_CHUNKS + four] = total;
        if four == 0u {
            split_weights[output] = vec2(top[query], weight_sums[query]);
        }
    }
#end
}
