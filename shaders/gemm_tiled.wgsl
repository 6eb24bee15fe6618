// GEMM on any device: row dot products, or with BY_NEURON scaled row sums, for many tokens.
// A workgroup of 16 × 16 threads takes 64 outputs × 64 tokens, 32 inner values a step.

#import tile_tokens
#import tile_weights

#buffer read input: array<vec4<f32>> // [token][input_pitch / 4]

// [chunk of inner values][output], or with BY_NEURON [inner][chunk of outputs].
var<workgroup> weight_tile: array<vec4<f32>, 512>;
// [token][chunk of inner values]
var<workgroup> input_tile: array<vec4<f32>, 512>;

fn load_weight_tile(id: u32, first_output: u32, step: u32) {
#if BY_NEURON
    let values = floats(fetch_tile(32u * step + id / 2u, first_output / 32u + id % 2u));
#unroll chunk 8
    weight_tile[8u * id + chunk] = values[chunk];
#end
#else
    // Thread x's four outputs lie 16 apart, so that neighbours read neighbouring banks.
    let values = floats(fetch_tile(first_output + id % 16u * 4u + id / 16u, step));
#unroll chunk 8
    weight_tile[64u * chunk + id] = values[chunk];
#end
#endif
}

// The weights of thread x's four outputs for one chunk of inner values.
fn thread_weights(x: u32, chunk: u32) -> mat4x4<f32> {
    let at = 64u * chunk + x;
    let block = mat4x4(weight_tile[at], weight_tile[at + 16u], weight_tile[at + 32u], weight_tile[at + 48u]);
#if BY_NEURON
    return block;
#else
    return transpose(block);
#endif
}

fn multiply_tile(id: u32, first_output: u32, first_token: u32) {
    let x = id % 16u;
    let y = id / 16u;
#if HOLDS_CODEBOOK
    hold_codebook(id);
#endif

    var sums: array<vec4<f32>, 4>;
    for (var step = 0u; step < params.input_pitch / 32u; step++) {
        if id < 64u {
            load_weight_tile(id, first_output, step);
        }
#unroll part 2
        let at = THREADS * part + id;
        let token = input_row(min(first_token + at / 8u, token_count() - 1u));
        input_tile[at] = input[token * params.input_pitch / 4u + 8u * step + at % 8u];
#end
        workgroupBarrier();
        for (var chunk = 0u; chunk < 8u; chunk++) {
            let block = thread_weights(x, chunk);
#unroll token 4
            sums[token] += block * input_tile[(16u * token + y) * 8u + chunk];
#end
        }
        workgroupBarrier();
    }

    let pair = first_output / 2u + 2u * x;
    for (var index = 0u; index < 8u; index++) {
        let token = first_token + index / 2u * 16u + y;
        let four = sums[index / 2u];
        if token < token_count() && pair + index % 2u < output_pairs() {
            epilogue(output_row(token), pair + index % 2u, select(four.xy, four.zw, index % 2u == 1u));
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) id: u32,
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
#if ROUTED
    take_tokens(workgroup.z);
    for (var token = 64u * workgroup.y; token < uniform_token_count(workgroup.z); token += 64u * grid.y) {
        multiply_tile(id, 64u * workgroup.x, token);
    }
#else
    multiply_tile(id, 64u * workgroup.x, 64u * workgroup.y);
#endif
}
