// GEMM on integer dot products: row dot products of quantised weights and 8-bit inputs, for many tokens.
// A step takes two groups of each row.

#import byte_dots
#import thread_tile

#buffer read input: array<vec4<u32>> // from `first_quant` on, [token][group] of (low bytes, high bytes, factors)
#param first_quant

// The chunks of a token's input in one step.
const TOKEN_CHUNKS = 6u;

// [half][group][output of a thread][thread across]
var<workgroup> weight_bytes: array<vec4<u32>, 4u * TILE_OUTPUTS>;
// [group][output of a thread][thread across] of each half's scale and offset
var<workgroup> weight_factors: array<vec4<f32>, 2u * TILE_OUTPUTS>;
var<workgroup> input_tile: array<vec4<u32>, TILE_TOKENS * TOKEN_CHUNKS>;

// All of a step's loads are issued before the first is used.
fn load_step(id: u32, first: vec2<u32>, step: u32) {
    var weights: array<Raw, WEIGHT_LOADS>;
#unroll load WEIGHT_LOADS
    let slot = (load * THREADS + id) / 2u % TILE_OUTPUTS;
    weights[load] = fetch_tile(first.x + slot % ACROSS * THREAD_OUTPUTS + slot / ACROSS, 2u * step + id % 2u);
#end
    var inputs: array<vec4<u32>, INPUT_LOADS>;
#unroll load INPUT_LOADS
    let at = load * THREADS + id;
    let steps = tile_row(first.y, at / TOKEN_CHUNKS) * (params.input_pitch / 64u) + step;
    inputs[load] = input[params.first_quant + steps * TOKEN_CHUNKS + at % TOKEN_CHUNKS];
#end

#unroll load WEIGHT_LOADS
    let slot = (load * THREADS + id) / 2u;
    if slot < TILE_OUTPUTS {
        let group = decode(weights[load]);
        let at = id % 2u * TILE_OUTPUTS + slot;
        weight_bytes[at] = group.low;
        weight_bytes[2u * TILE_OUTPUTS + at] = group.high;
        weight_factors[at] = vec4(group.scale.x, group.offset.x, group.scale.y, group.offset.y);
    }
#end
#unroll load INPUT_LOADS
    if load * THREADS + id < TILE_TOKENS * TOKEN_CHUNKS {
        input_tile[load * THREADS + id] = inputs[load];
    }
#end
}

// A group of weights or of inputs. An input's factors are its scale, its sum, and the sum of each half.
struct Operand { low: vec4<u32>, high: vec4<u32>, factors: vec4<f32> }

fn add_product(sum: f32, weights: Operand, inputs: Operand) -> f32 {
    let low = add_bytes(0, weights.low, inputs.low);
    var scaled = weights.factors.x * f32(add_bytes(low, weights.high, inputs.high));
    var offset = fma(-weights.factors.y, inputs.factors.y, sum);
    if SPLIT_SCALES {
        scaled = fma(weights.factors.x, f32(low), weights.factors.z * f32(add_bytes(0, weights.high, inputs.high)));
        offset = fma(-weights.factors.y, inputs.factors.z, fma(-weights.factors.w, inputs.factors.w, sum));
    }
    return fma(scaled, inputs.factors.x, select(offset, sum, SIGNED));
}

fn multiply_tile(id: u32, first: vec2<u32>) {
    let place = place_of(id);
    let steps = params.input_pitch / 64u;
    var sums = Sums();
    for (var step = 0u; step < steps; step++) {
        load_step(id, first, step);
        workgroupBarrier();
        for (var group = 0u; group < 2u; group++) {
            var rows: array<Operand, THREAD_OUTPUTS>;
#unroll pair THREAD_PAIRS
#unroll member 2
            let at = group * TILE_OUTPUTS + (2u * pair + member) * ACROSS + place.x;
            rows[2u * pair + member] = Operand(weight_bytes[at], weight_bytes[2u * TILE_OUTPUTS + at], weight_factors[at]);
#end
#end
#unroll block BLOCKS
            if is_live(block, first.y) {
#unroll own BLOCK_TOKENS
                const token = block * BLOCK_TOKENS + own;
                let at = (token * DOWN + place.y) * TOKEN_CHUNKS + 3u * group;
                let inputs = Operand(input_tile[at], input_tile[at + 1u], bitcast<vec4<f32>>(input_tile[at + 2u]));
#unroll pair THREAD_PAIRS
                let sum = sums[token][pair];
                sums[token][pair] = vec2(add_product(sum.x, rows[2u * pair], inputs), add_product(sum.y, rows[2u * pair + 1u], inputs));
#end
#end
            }
#end
        }
        workgroupBarrier();
    }
    finish_tile(place, first, sums);
}
