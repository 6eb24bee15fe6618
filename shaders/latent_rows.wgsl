// Readies each token for latent attention. Along the grid's x, a workgroup has one query head, and the last has the key.
//
// A query's part that does not turn goes to `head_rows`, to be mapped into the latent's space. Its other part is rotated,
// and goes to the end of its head in `queries`. The key is the norm of the latent and its rotated part, and is appended to
// the cache. In both, zeros pad the latent to VALUE_SIZE.

#import append_pair
#import rotations
#import threads

#buffer read projected: array<vec2<f32>> // [token][projected_pitch / 2], with the latent from latent_start / 2 on
#buffer read projected_queries: array<vec2<f32>> // [token][query_pitch / 2] of [HEADS][NOPE_PAIRS + ROPE_PAIRS]
#buffer read norm_weights: array<vec2<f32>> // [RANK_PAIRS]
#buffer write head_rows: array<vec2<f32>> // [token][HEADS][PADDED_NOPE_PAIRS]
#buffer write queries: array<vec2<f32>> // [token][HEADS][HEAD_PAIRS]
#param projected_pitch
#param latent_start
#param query_pitch
#param epsilon: f32

const VALUE_PAIRS = VALUE_SIZE / 2u;
const ROPE_PAIRS = HEAD_PAIRS - VALUE_PAIRS;

fn ready_query(id: u32, token: u32, head: u32) {
    let start = token * params.query_pitch / 2u + head * (NOPE_PAIRS + ROPE_PAIRS);
    let row = token * HEADS + head;
    for (var pair = id; pair < PADDED_NOPE_PAIRS; pair += THREADS) {
        let values = projected_queries[start + min(pair, NOPE_PAIRS - 1u)];
        head_rows[row * PADDED_NOPE_PAIRS + pair] = select(vec2(0.0), values, pair < NOPE_PAIRS);
    }
    for (var pair = RANK_PAIRS + id; pair < HEAD_PAIRS; pair += THREADS) {
        let turning = max(pair, VALUE_PAIRS) - VALUE_PAIRS;
        let rotated = rotate(token, turning, projected_queries[start + NOPE_PAIRS + turning]);
        queries[row * HEAD_PAIRS + pair] = select(vec2(0.0), rotated, pair >= VALUE_PAIRS);
    }
}

fn append_key(thread: Thread, token: u32) {
    let start = (token * params.projected_pitch + params.latent_start) / 2u;
    var squares = 0.0;
    for (var pair = thread_id(thread); pair < RANK_PAIRS; pair += THREADS) {
        squares += dot(projected[start + pair], projected[start + pair]);
    }
    let factor = inverseSqrt(reduce(thread, vec4(squares), THREADS, SUM).x / f32(2u * RANK_PAIRS) + params.epsilon);
    for (var pair = thread_id(thread); pair < HEAD_PAIRS; pair += THREADS) {
        var values = vec2(0.0);
        if pair < RANK_PAIRS {
            values = projected[start + pair] * factor * norm_weights[pair];
        } else if pair >= VALUE_PAIRS {
            values = rotate(token, pair - VALUE_PAIRS, projected[start + RANK_PAIRS + pair - VALUE_PAIRS]);
        }
        append_pair(token, 0u, pair, values);
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    if workgroup.x < HEADS {
        ready_query(thread_id(thread), workgroup.y, workgroup.x);
    } else {
        append_key(thread, workgroup.y);
    }
}
