// Writes a token's input for `gemv`: as floats, as planes of floats, and as groups of 32 signed bytes.

#import threads

#buffer write input: array<vec4<f32>> // [token][input_pitch / 4]
#buffer write input_planes: array<vec4<f32>> // [token][8][groups]
#buffer write input_quants: array<u32> // [token][2][groups][4]
#buffer write input_scales: array<vec2<f32>> // [token][groups] of (scale, sum of the rounded values)
#param groups
#param input_pitch

// Stores four values, unless their `chunk` lies past the row. Every thread must call it, and each run of eight threads
// must have the chunks of one group.
fn store_input(thread: Thread, token: u32, chunk: u32, values: vec4<f32>) {
    let sizes = abs(values);
    let own_largest = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
    // `max` and rounding both drop a NaN, so the scale is made to carry it.
    let broken = any((bitcast<vec4<u32>>(sizes)) >= vec4(0x7f800000u));
    let found = reduce(thread, vec4(own_largest, f32(broken), 0.0, 0.0), 8u, MAX);
    let rounded = round(values * select(0.0, 127.0 / found.x, found.x > 1e-30));
    let sum = reduce(thread, vec4(dot(rounded, vec4(1.0))), 8u, SUM).x;

    let group = chunk / 8u;
    if group < params.groups {
        input[token * params.input_pitch / 4u + chunk] = values;
        input_planes[(token * 8u + chunk % 8u) * params.groups + group] = values;
        input_quants[((token * 2u + chunk / 4u % 2u) * params.groups + group) * 4u + chunk % 4u] = pack4xI8(vec4<i32>(rounded));
        if chunk % 8u == 0u {
            let scale = bitcast<f32>(select(bitcast<u32>(found.x / 127.0), 0x7fc00000u, found.y > 0.0));
            input_scales[token * params.groups + group] = vec2(scale, scale * sum);
        }
    }
}
