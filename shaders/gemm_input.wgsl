// Readies a batch for the GEMM kernels, a workgroup for each token. Rows are padded with zeros to
// `input_pitch`. With HALVES they become f16, scaled by token so that no activation overflows.
// With ROUTED it readies the rows of some experts, which have one for each of their tokens.

#import threads
#import source
#if ROUTED
#import tile_tokens
#endif

#if HALVES
#buffer write input: array<vec2<u32>> // [token][input_pitch / 4]
#buffer write input_scales: array<f32> // [token]
#else
#buffer write input: array<vec4<f32>> // [token][input_pitch / 4]
#endif
#param input_pitch

// What a row's largest value becomes: high, to keep its small ones out of f16's subnormals.
const HALF_TARGET = 16384.0;

fn ready_row(thread: Thread, token: u32) {
    let chunks = params.input_pitch / 4u;
#if LAYER_NORM
    measure_row(thread, token);
#endif

    var squares = 0.0;
    var sizes = vec4(1e-30);
    for (var chunk = thread_id(thread); chunk < chunks; chunk += THREADS) {
        let values = load_source(token, chunk);
        squares += dot(values, values);
        sizes = max(sizes, abs(weighted(values, chunk)));
    }
    let own = vec4(squares, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), 0.0, 0.0);
    let row = reduce(thread, own, THREADS, vec4(false, true, true, true));

    for (var chunk = thread_id(thread); chunk < chunks; chunk += THREADS) {
        let values = weighted(load_source(token, chunk), chunk);
#if HALVES
        let scaled = values * (HALF_TARGET / row.y);
        input[token * chunks + chunk] = vec2(pack2x16float(scaled.xy), pack2x16float(scaled.zw));
#else
        input[token * chunks + chunk] = values * norm_factor(row.x);
#endif
    }
#if HALVES
    if thread_id(thread) == 0u {
        input_scales[token] = norm_factor(row.x) * row.y / HALF_TARGET;
    }
#endif
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
#if ROUTED
    take_tokens(workgroup.z);
    for (var token = workgroup.y; token < uniform_token_count(workgroup.z); token += grid.y) {
        ready_row(thread, output_row(token));
    }
#else
    ready_row(thread, workgroup.y);
#endif
}
