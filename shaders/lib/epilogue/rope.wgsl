// For the stacked rows of Q, K and V: with ROTATES it rotates Q and K, and it appends K and V to the cache.

#import append_pair
#if ROTATES
#import rotations
#endif
#if BIASED
#import bias
#endif

#buffer write queries: array<vec2<f32>> // [token][HEADS][HEAD_SIZE / 2]
#param first_row

// The pair's rotation. A kernel may load it early, and then call `epilogue_with`.
fn operand_of(token: u32, pair: u32) -> vec2<f32> {
#if ROTATES
    return rotation(token, (params.first_row / 2u + pair) % HEAD_PAIRS);
#else
    return vec2(1.0, 0.0);
#endif
}

fn epilogue_with(token: u32, pair: u32, product: vec2<f32>, turn: vec2<f32>) {
    var result = product;
#if BIASED
    result += pair_biases(pair_indices(pair));
#endif
    let stacked = params.first_row / 2u + pair;
    let head = stacked / HEAD_PAIRS;
    let in_head = stacked % HEAD_PAIRS;
#if ROTATES
    result = select(result, turned(result, turn), head < HEADS + KV_HEADS);
#endif
    if head < HEADS {
#if QUERY_FACTOR
        result *= rotation(token, HEAD_PAIRS).x;
#endif
        queries[token * HEADS * HEAD_PAIRS + stacked] = result;
    } else {
        append_pair(token, head - HEADS, in_head, result);
    }
}

fn epilogue(token: u32, pair: u32, product: vec2<f32>) {
    epilogue_with(token, pair, product, operand_of(token, pair));
}
