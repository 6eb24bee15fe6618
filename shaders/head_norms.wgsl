// Takes the RMS norm of each query and key head, then rotates and appends as the RoPE epilogue of a GEMV would.
// With NORMS_VALUES each value head has a norm too. With ACROSS_HEADS a norm spans all the queries, or all the keys.
// A workgroup has one head of one token, and a thread one pair.

#import threads
#import epilogue/rope

#buffer read source: array<vec2<f32>> // [token][source_pitch / 2]: the heads of Q, K and V
#buffer read norm_weights: array<vec2<f32>> // the queries' and then the keys'
#param source_pitch
#param epsilon: f32

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let head = workgroup.x;
    let has_pair = thread_id(thread) < HEAD_PAIRS;
    let in_head = min(thread_id(thread), HEAD_PAIRS - 1u);
    let pair = head * HEAD_PAIRS + in_head;
    let row = workgroup.y * params.source_pitch / 2u;
    let values = source[row + pair];
#if ACROSS_HEADS
    let spanned = select(vec2(HEADS, HEADS + KV_HEADS), vec2(0u, HEADS), head < HEADS);
    var own_squares = 0.0;
    for (var other = spanned.x; other < spanned.y; other++) {
        let others = source[row + other * HEAD_PAIRS + in_head];
        own_squares += dot(others, others) / f32(spanned.y - spanned.x);
    }
    let weights = norm_weights[min(head, HEADS + KV_HEADS - 1u) * HEAD_PAIRS + in_head];
#else
    let own_squares = dot(values, values);
    let weights = norm_weights[select(HEAD_PAIRS, 0u, head < HEADS) + in_head];
#endif
    let squares = reduce(thread, vec4(select(0.0, own_squares, has_pair)), THREADS, SUM).x;
    let scaled = values * inverseSqrt(squares / f32(HEAD_SIZE) + params.epsilon);
#if NORMS_VALUES
    let as_value = scaled;
#else
    let as_value = values;
#endif
    if has_pair {
        epilogue(workgroup.y, pair, select(as_value, scaled * weights, head < HEADS + KV_HEADS));
    }
}
