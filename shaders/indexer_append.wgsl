// Readies the indexer's queries, and writes the key of each block that the batch finishes. A workgroup has one query head
// of one token or, after those, its key. A thread has one pair of that head.
//
// A block's key is made by the workgroup of its first row in the batch. Only that of a segment's first row touches the
// sequence's ring of keys, so that no other can race with it.

#import batch
#import block_keys
#import threads

#buffer read projected: array<vec2<f32>> // [token][projected_pitch / 2]: the queries, and then the key
#buffer read norm_weights: array<vec2<f32>> // [query or key][PAIRS]
#buffer read rotations: array<vec2<f32>> // [token][ROTATED_PAIRS] of (cos, sin)
#buffer write queries: array<vec2<f32>> // [token][HEADS][PAIRS]
#buffer write keys: array<vec2<f32>>
#buffer write open_blocks: array<vec4<f32>> // [state][position % PLACES][PAIRS] of (key, rotation)
#param projected_pitch
#param pool
#param epsilon: f32

const PAIRS = HEAD_SIZE / 2u;

fn projected_pair(token: u32, head: u32, pair: u32) -> vec2<f32> {
    return projected[token * params.projected_pitch / 2u + head * PAIRS + pair];
}

fn rotation(token: u32, pair: u32) -> vec2<f32> {
    return select(vec2(1.0, 0.0), rotations[token * ROTATED_PAIRS + min(pair, ROTATED_PAIRS - 1u)], pair < ROTATED_PAIRS);
}

fn segment_end(token: u32) -> u32 {
    var index = 0u;
    while batch.segments[index].end_row <= token {
        index++;
    }
    return batch.segments[index].end_row;
}

fn ring_index(state: u32, position: u32, pair: u32) -> u32 {
    return (state * PLACES + position % PLACES) * PAIRS + pair;
}

// Takes the RMS norm of a head and rotates it. Every thread of the workgroup must call it.
fn finish(thread: Thread, values: vec2<f32>, weights: vec2<f32>, turn: vec2<f32>) -> vec2<f32> {
    let squares = reduce(thread, vec4(select(0.0, dot(values, values), thread_id(thread) < PAIRS)), THREADS, SUM).x;
    let scaled = values * inverseSqrt(squares / f32(HEAD_SIZE) + params.epsilon) * weights;
    return vec2(scaled.x * turn.x - scaled.y * turn.y, scaled.x * turn.y + scaled.y * turn.x);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let head = workgroup.x;
    let token = workgroup.y;
    let has_pair = thread_id(thread) < PAIRS;
    let pair = min(thread_id(thread), PAIRS - 1u);
    if head < HEADS {
        let query = finish(thread, projected_pair(token, head, pair), norm_weights[pair], rotation(token, pair));
        if has_pair {
            queries[(token * HEADS + head) * PAIRS + pair] = query;
        }
        return;
    }

    let row = batch.rows[token];
    let earlier = row.position % BLOCK_TOKENS;
    if earlier > 0u && row.rows_before > 0u {
        return;
    }
    let end = segment_end(token);
    let block_end = token + BLOCK_TOKENS - earlier;
    var sums = vec2(0.0);
    var first_rotation = rotation(token, pair);
    if earlier > 0u {
        first_rotation = open_blocks[ring_index(row.state, row.position - earlier, pair)].zw;
    }
    for (var position = row.position - earlier; position < row.position; position++) {
        sums += open_blocks[ring_index(row.state, position, pair)].xy;
    }
    for (var member = token; member < min(block_end, end); member++) {
        sums += projected_pair(member, HEADS, pair);
    }
    let key = finish(thread, sums / f32(BLOCK_TOKENS), norm_weights[PAIRS + pair], first_rotation);
    if has_pair && block_end <= end {
        keys[2u * key_index(batch.rows[block_end - 1u].slots[params.pool], pair / 2u) + pair % 2u] = key;
    }

    if has_pair && row.rows_before == 0u {
        for (var kept = end - min(PLACES, end - token); kept < end; kept++) {
            let index = ring_index(row.state, row.position + kept - token, pair);
            open_blocks[index] = vec4(projected_pair(kept, HEADS, pair), rotation(kept, pair));
        }
    }
}
