// A token's input, as `gemv_input` leaves it, and its dot product with a group of weights.
// Needs GROUPS.
//
// Every product that is added goes through `fma`. A compiler could otherwise fuse it in one variant of a kernel
// and not in another, and a token's bits would depend on its company.

#import weights

#if OWN_INPUTS
// Each of the token's experts has a part of one long input.
const INPUT_GROUPS = TOP_K * GROUPS;

fn input_group(group: u32) -> u32 {
    return choice * GROUPS + group;
}
#else
const INPUT_GROUPS = GROUPS;

fn input_group(group: u32) -> u32 {
    return group;
}
#endif

#if INTEGER_DOT
#import byte_dots

#buffer read input_quants: array<vec4<u32>> // [token][2][INPUT_GROUPS]: the low halves, then the high ones
#buffer read input_scales: array<vec2<f32>> // [token][INPUT_GROUPS] of (scale, sum of the values)

struct Input { low: vec4<u32>, high: vec4<u32>, scale: f32, sum: f32 }

fn load_input(token: u32, group: u32) -> Input {
    let at = input_group(group);
    let scales = input_scales[token * INPUT_GROUPS + at];
    let low = 2u * token * INPUT_GROUPS + at;
    return Input(input_quants[low], input_quants[low + INPUT_GROUPS], scales.x, scales.y);
}

// Returns `sum` plus the dot product of a group of weights with its input.
fn add_dot(sum: f32, raw: Raw, input: Input) -> f32 {
    let group = decode(raw);
    let low = add_bytes(0, group.low, input.low);
    var scaled = group.scale.x * f32(add_bytes(low, group.high, input.high));
    var total = fma(-group.offset.x, input.sum, sum);
    if SPLIT_SCALES {
        scaled = fma(group.scale.x, f32(low), group.scale.y * f32(add_bytes(0, group.high, input.high)));
        // This sum is the same for every row, so the compiler computes it once.
        let high_sum = f32(add_bytes(0, vec4(0x01010101u), input.high)) * input.scale;
        total = fma(group.offset.x - group.offset.y, high_sum, total);
    }
    return fma(scaled, input.scale, select(total, sum, SIGNED));
}
#else
// The input lies in planes, so that neighbouring threads read neighbouring bytes.
#buffer read input_planes: array<vec4<f32>> // [token][8][INPUT_GROUPS]

alias Input = Floats;

fn load_input(token: u32, group: u32) -> Floats {
    var values: Floats;
#unroll chunk 8
    values[chunk] = input_planes[(token * 8u + chunk) * INPUT_GROUPS + input_group(group)];
#end
    return values;
}

fn add_dot(sum: f32, raw: Raw, input: Floats) -> f32 {
    let values = floats(raw);
    var sums = vec4(sum, 0.0, 0.0, 0.0);
#unroll chunk 8
    sums = fma(values[chunk], input[chunk], sums);
#end
    return (sums.x + sums.y) + (sums.z + sums.w);
}
#endif
