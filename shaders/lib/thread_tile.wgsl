// How a GEMM with no matrix units shares out its tile. The threads form a grid, ACROSS wide. Each sums
// THREAD_PAIRS neighbouring pairs of outputs for THREAD_TOKENS tokens, which lie DOWN apart.
// The kernel provides `multiply_tile`.

#import tile_tokens
#import tile_weights

#if HALF_INPUTS
#buffer read input_scales: array<f32> // [token]
#endif

const DOWN = THREADS / ACROSS;
const THREAD_OUTPUTS = 2u * THREAD_PAIRS;
const TILE_OUTPUTS = ACROSS * THREAD_OUTPUTS;
const TILE_TOKENS = DOWN * THREAD_TOKENS;

alias Sums = array<array<vec2<f32>, THREAD_PAIRS>, THREAD_TOKENS>;

// A thread's place in the grid. Each four threads form a square, since NVIDIA reads workgroup memory
// twice as fast for neighbours that want the same address.
fn place_of(id: u32) -> vec2<u32> {
    return vec2(id / 2u % ACROSS, id / (2u * ACROSS) * 2u + id % 2u);
}

// Whether a `block` of BLOCK_TOKENS of each thread's tokens is multiplied. The test takes a twentieth of the time, so
// it is made only for experts, which seldom have a whole tile.
fn is_live(block: u32, first_token: u32) -> bool {
#if ROUTED
    return block == 0u || first_token + block * BLOCK_TOKENS * DOWN < token_count();
#else
    return true;
#endif
}

// The row of the input for one of the tile's tokens. Those past the batch repeat its last.
fn tile_row(first_token: u32, token: u32) -> u32 {
    return input_row(min(first_token + token, token_count() - 1u));
}

// Runs the epilogue on a thread's sums. `first` is the corner of the tile, as (output, token).
fn finish_tile(place: vec2<u32>, first: vec2<u32>, all: Sums) {
    var sums = all;
    for (var token = first.y + place.y; token < min(first.y + TILE_TOKENS, token_count()); token += DOWN) {
#if HALF_INPUTS
        let scale = input_scales[input_row(token)];
#else
        const scale = 1.0;
#endif
#unroll own THREAD_PAIRS
        let pair = first.x / 2u + place.x * THREAD_PAIRS + own;
        if pair < output_pairs() {
            epilogue(output_row(token), pair, sums[0][own] * scale);
        }
#end
        // The sums move up, because an index that varies would take them out of their registers.
#unroll later THREAD_TOKENS
        sums[later] = sums[min(later + 1u, THREAD_TOKENS - 1u)];
#end
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) id: u32,
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
#if HOLDS_CODEBOOK
    hold_codebook(id);
#endif
#if ROUTED
    take_tokens(workgroup.z);
    for (var token = TILE_TOKENS * workgroup.y; token < uniform_token_count(workgroup.z); token += TILE_TOKENS * grid.y) {
        multiply_tile(id, vec2(TILE_OUTPUTS * workgroup.x, token));
    }
#else
    multiply_tile(id, vec2(TILE_OUTPUTS, TILE_TOKENS) * workgroup.xy);
#endif
}
