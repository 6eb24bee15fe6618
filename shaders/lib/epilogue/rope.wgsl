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

fn epilogue(token: u32, pair: u32, product: vec2<f32>) {
    var result = product;
#if BIASED
    result += pair_biases(pair_indices(pair));
#endif
    let stacked = params.first_row / 2u + pair;
    let head = stacked / HEAD_PAIRS;
    let in_head = stacked % HEAD_PAIRS;
#if ROTATES
    result = select(result, rotate(token, in_head, result), head < HEADS + KV_HEADS);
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
