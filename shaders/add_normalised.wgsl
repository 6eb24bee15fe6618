// Adds the RMS norm of a block's output to the residual stream, and scales the sum. A workgroup has one token.
// With BRANCHES there are two outputs, each of which has a norm of its own first. It leaves the outputs zero for the next block.

#import threads

#buffer write residual: array<vec4<f32>> // [token][chunks]
#buffer write block_output: array<vec4<f32>> // [token][chunks]
#buffer read norm_weights: array<vec4<f32>> // [chunks]
#if BRANCHES
#buffer write routed_output: array<vec4<f32>> // [token][chunks]
#buffer read branch_weights: array<vec4<f32>> // [2][chunks]
#endif
#param chunks
#param epsilon: f32
#param scale: f32

// What the norms of two rows multiply them by, given this thread's part of their sums of squares.
fn norm_factors(thread: Thread, squares: vec2<f32>) -> vec2<f32> {
    let sums = reduce(thread, vec4(squares, 0.0, 0.0), THREADS, SUM).xy;
    return inverseSqrt(sums / f32(4u * params.chunks) + params.epsilon);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let id = thread_id(thread);
    let start = workgroup.y * params.chunks;
    // Everything is loaded first, so that the loads overlap. Past the end of the row it is all zero.
    var values: array<vec4<f32>, STEPS>;
    var routed: array<vec4<f32>, STEPS>;
    var sums: array<vec4<f32>, STEPS>;
    var weights: array<vec4<f32>, STEPS>;
    var squares = vec2(0.0);
#unroll step STEPS
    let chunk = min(step * THREADS + id, params.chunks - 1u);
    let is_own = step * THREADS + id < params.chunks;
    values[step] = select(vec4(0.0), block_output[start + chunk], is_own);
    sums[step] = residual[start + chunk];
    weights[step] = norm_weights[chunk];
#if BRANCHES
    routed[step] = select(vec4(0.0), routed_output[start + chunk], is_own);
#endif
    squares += vec2(dot(values[step], values[step]), dot(routed[step], routed[step]));
#end
#if BRANCHES
    let factors = norm_factors(thread, squares);
    squares = vec2(0.0);
#unroll step STEPS
    let chunk = min(step * THREADS + id, params.chunks - 1u);
    values[step] = values[step] * factors.x * branch_weights[chunk] + routed[step] * factors.y * branch_weights[params.chunks + chunk];
    squares.x += dot(values[step], values[step]);
#end
#endif
    let factor = norm_factors(thread, squares).x;
#unroll step STEPS
    let chunk = step * THREADS + id;
    if chunk < params.chunks {
        residual[start + chunk] = (sums[step] + values[step] * factor * weights[step]) * params.scale;
        block_output[start + chunk] = vec4(0.0);
#if BRANCHES
        routed_output[start + chunk] = vec4(0.0);
#endif
    }
#end
}
