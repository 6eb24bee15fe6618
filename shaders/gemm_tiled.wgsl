// GEMM on any device: row dot products, or with BY_NEURON scaled row sums, for many tokens.
// A step takes 32 inner values, in chunks of CHUNK_VALUES. A thread has eight outputs, whose weights for a chunk
// fill eight slots. The next step's loads are in flight while this one is multiplied.
//
// With HALF_PRODUCTS, the products of one step are summed in f16, and the steps in f32.

#import thread_tile
#if HALF_PRODUCTS
#import tile_halves
#else
#import tile_floats
#endif

#buffer read input: array<InputLoad> // [token][input_pitch / CHUNK_VALUES]

const CHUNKS = 32u / CHUNK_VALUES;
const TILE_GROUPS = TILE_OUTPUTS / 32u;

alias Slots = array<Chunk, 8>;

// [chunk][slot][thread across]
var<workgroup> weight_tile: array<Chunk, CHUNKS * TILE_OUTPUTS>;
var<workgroup> input_tile: array<Chunk, TILE_TOKENS * CHUNKS>;

// Where a token's chunk lies in `input_tile`. Odd tokens swap theirs in pairs, so that neighbours read other banks.
fn input_place(token: u32, chunk: u32) -> u32 {
    return token * CHUNKS + (chunk ^ (token % 2u));
}

#if BY_NEURON
fn load_weights(id: u32, first_output: u32, step: u32) -> WeightLoad {
    return fetch_tile(32u * step + id / TILE_GROUPS, first_output / 32u + id % TILE_GROUPS);
}
#endif

struct Loads {
    weights: WeightLoad,
    inputs: array<InputLoad, INPUT_LOADS>,
}

fn load_step(id: u32, first: vec2<u32>, step: u32) -> Loads {
    var loads: Loads;
    if id < WEIGHT_LOADERS {
        loads.weights = load_weights(id, first.x, step);
    }
#unroll load INPUT_LOADS
    let row = tile_row(first.y, (load * THREADS + id) / CHUNKS);
    loads.inputs[load] = input[row * (params.input_pitch / CHUNK_VALUES) + step * CHUNKS + id % CHUNKS];
#end
    return loads;
}

fn store_step(id: u32, loads: Loads) {
    if id < WEIGHT_LOADERS {
        store_weights(id, loads.weights);
    }
#unroll load INPUT_LOADS
    let token = (load * THREADS + id) / CHUNKS;
    if token < TILE_TOKENS {
        input_tile[input_place(token, id % CHUNKS)] = input_chunk(loads.inputs[load]);
    }
#end
}

#if HALF_PRODUCTS
alias StepSums = array<array<Pair, THREAD_PAIRS>, THREAD_TOKENS>;
#else
alias StepSums = Sums;
#endif

fn add_step(before: StepSums, place: vec2<u32>, first_token: u32) -> StepSums {
    var sums = before;
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        var slots: Slots;
#unroll slot 8
        slots[slot] = weight_tile[chunk * TILE_OUTPUTS + slot * ACROSS + place.x];
#end
        var weights: array<array<Pair, THREAD_PAIRS>, CHUNK_VALUES>;
#unroll inner CHUNK_VALUES
#unroll pair THREAD_PAIRS
        weights[inner][pair] = weight_pair(slots, inner, pair);
#end
#end
#unroll block BLOCKS
        if is_live(block, first_token) {
#unroll own BLOCK_TOKENS
            const token = block * BLOCK_TOKENS + own;
            let inputs = input_tile[token * DOWN * CHUNKS + input_place(place.y, chunk)];
#unroll inner CHUNK_VALUES
            let value = input_value(inputs, inner);
#unroll pair THREAD_PAIRS
            sums[token][pair] = fma(weights[inner][pair], value, sums[token][pair]);
#end
#end
#end
        }
#end
    }
    return sums;
}

fn multiply_tile(id: u32, first: vec2<u32>) {
    let place = place_of(id);
    let steps = params.input_pitch / 32u;
    var sums = Sums();
    var loads = load_step(id, first, 0u);
    for (var step = 0u; step < steps; step++) {
        store_step(id, loads);
        loads = load_step(id, first, min(step + 1u, steps - 1u));
        workgroupBarrier();
#if HALF_PRODUCTS
        let added = add_step(StepSums(), place, first.y);
#unroll token THREAD_TOKENS
#unroll pair THREAD_PAIRS
        sums[token][pair] += vec2<f32>(added[token][pair]);
#end
#end
#else
        sums = add_step(sums, place, first.y);
#endif
        workgroupBarrier();
    }
    finish_tile(place, first, sums);
}
