// The tiles of `gemm_tiled` in f16, where one instruction serves a pair of outputs. A chunk is eight inner values.

enable f16;

#import weight_halves

alias Pair = vec2<f16>;
alias Chunk = vec4<u32>;
alias InputLoad = vec4<u32>;

fn input_chunk(load: InputLoad) -> Chunk {
    return load;
}

fn input_value(chunk: Chunk, inner: u32) -> Pair {
    return vec2(bitcast<Pair>(chunk[inner / 2u])[inner % 2u]);
}

fn words_of(low: vec4<f16>, high: vec4<f16>) -> Chunk {
    return vec4(bitcast<u32>(low.xy), bitcast<u32>(low.zw), bitcast<u32>(high.xy), bitcast<u32>(high.zw));
}

#if BY_NEURON
// A thread's slot holds all its outputs for one inner value.
alias WeightLoad = Raw;
const WEIGHT_LOADERS = TILE_OUTPUTS;

fn store_weights(id: u32, load: WeightLoad) {
    let values = weight_halves(load);
#unroll slot 4
    weight_tile[4u * id + slot] = words_of(values[2u * slot], values[2u * slot + 1u]);
#end
}

fn weight_pair(slots: Slots, inner: u32, pair: u32) -> Pair {
    return bitcast<Pair>(slots[inner][pair]);
}
#else
// A thread's slot holds a pair of its outputs for half of the chunk.
alias WeightLoad = array<Raw, 2>;
const WEIGHT_LOADERS = TILE_OUTPUTS / 2u;

fn load_weights(id: u32, first_output: u32, step: u32) -> WeightLoad {
    let row = first_output + id % ACROSS * THREAD_OUTPUTS + id / ACROSS * 2u;
    return WeightLoad(fetch_tile(row, step), fetch_tile(row + 1u, step));
}

fn store_weights(id: u32, load: WeightLoad) {
    let firsts = weight_halves(load[0]);
    let seconds = weight_halves(load[1]);
#unroll four 8
    let a = firsts[four];
    let b = seconds[four];
    let slot = id / ACROSS * 2u + four % 2u;
    weight_tile[four / 2u * TILE_OUTPUTS + slot * ACROSS + id % ACROSS] = words_of(vec4(a.x, b.x, a.y, b.y), vec4(a.z, b.z, a.w, b.w));
#end
}

fn weight_pair(slots: Slots, inner: u32, pair: u32) -> Pair {
    return bitcast<Pair>(slots[2u * pair + inner / 4u][inner % 4u]);
}
#endif
