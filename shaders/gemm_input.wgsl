// Readies a batch for the GEMM kernels, a workgroup for each token. Rows are padded with zeros to
// `input_pitch`. With HALVES they become f16, scaled so that each token's largest is HALF_TARGET.
// With BYTES they are also rounded to groups of 32 signed bytes, as `gemm_integer` reads them.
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

#if BYTES
#import byte_dots

#param first_quant

fn store_bytes(token: u32, group: u32, factor: f32) {
    var values: array<vec4<f32>, 8>;
    // The sizes are compared as bits, which put a NaN above every number. So the scale carries it.
    var sizes = vec4(0u);
#unroll chunk 8
    values[chunk] = weighted(load_source(token, 8u * group + chunk), 8u * group + chunk);
    sizes = max(sizes, bitcast<vec4<u32>>(values[chunk]) & vec4(0x7fffffffu));
#end
    let largest = bitcast<f32>(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    let steps = select(0.0, 127.0 / largest, largest > 1e-30);
    var words: array<u32, 8>;
#unroll chunk 8
    words[chunk] = pack4xI8(vec4<i32>(round(values[chunk] * steps)));
#end
    let low = vec4(words[0], words[1], words[2], words[3]);
    let high = vec4(words[4], words[5], words[6], words[7]);
    let ones = vec4(0x01010101u);
    let scale = factor * largest / 127.0;
    let sums = scale * vec2(f32(add_bytes(0, low, ones)), f32(add_bytes(0, high, ones)));

    let at = 2u * (params.first_quant + 3u * (token * params.input_pitch / 32u + group));
    let record = array(low.xy, low.zw, high.xy, high.zw, bitcast<vec2<u32>>(vec2(scale, sums.x + sums.y)), bitcast<vec2<u32>>(sums));
#unroll part 6
    input[at + part] = record[part];
#end
}
#endif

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
        let scaled = values * (f32(HALF_TARGET) / row.y);
        input[token * chunks + chunk] = vec2(pack2x16float(scaled.xy), pack2x16float(scaled.zw));
#else
        input[token * chunks + chunk] = values * norm_factor(row.x);
#endif
    }
#if HALVES
    if thread_id(thread) == 0u {
        input_scales[token] = norm_factor(row.x) * row.y / f32(HALF_TARGET);
    }
#endif
#if BYTES
    for (var group = thread_id(thread); group < chunks / 8u; group += THREADS) {
        store_bytes(token, group, norm_factor(row.x));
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
