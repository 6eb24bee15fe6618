// The tiles of `gemm_tiled` in f32. A chunk is four inner values.

alias Pair = vec2<f32>;
alias Chunk = vec4<f32>;
alias WeightLoad = Raw;

#if HALF_INPUTS
alias InputLoad = vec2<u32>;

fn input_chunk(load: InputLoad) -> Chunk {
    return vec4(unpack2x16float(load.x), unpack2x16float(load.y));
}
#else
alias InputLoad = vec4<f32>;

fn input_chunk(load: InputLoad) -> Chunk {
    return load;
}
#endif

fn input_value(chunk: Chunk, inner: u32) -> Pair {
    return vec2(chunk[inner]);
}

const WEIGHT_LOADERS = TILE_OUTPUTS;

#if BY_NEURON
// A thread's slot holds four of its outputs for one inner value.
fn store_weights(id: u32, load: WeightLoad) {
    let values = floats(load);
#unroll chunk 8
    weight_tile[(id / TILE_GROUPS * 2u + chunk % 2u) * ACROSS + id % TILE_GROUPS * 4u + chunk / 2u] = values[chunk];
#end
}

fn weight_pair(slots: Slots, inner: u32, pair: u32) -> Pair {
    let slot = slots[2u * inner + pair / 2u];
    return select(slot.xy, slot.zw, pair % 2u == 1u);
}
#else
// A thread's slot holds one of its outputs for the whole chunk.
fn load_weights(id: u32, first_output: u32, step: u32) -> WeightLoad {
    return fetch_tile(first_output + id % ACROSS * THREAD_OUTPUTS + id / ACROSS, step);
}

fn store_weights(id: u32, load: WeightLoad) {
    let values = floats(load);
#unroll chunk 8
    weight_tile[chunk * TILE_OUTPUTS + id] = values[chunk];
#end
}

fn weight_pair(slots: Slots, inner: u32, pair: u32) -> Pair {
    return vec2(slots[2u * pair][inner], slots[2u * pair + 1u][inner]);
}
#endif
