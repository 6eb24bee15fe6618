// What the kernels of the delta rule agree on. Needs KEY_HEADS, VALUE_HEADS, HEAD_SIZE, TAPS and STATE_FLOATS.
//
// A token's projection is [q | k | v | z | beta | alpha], and its convolved row is [q | k | v | (decay, beta, 0, 0) of
// each value head], and then what lib/delta_tiles.wgsl adds.
// A state is [VALUE_HEADS][value][key], and then [position % HISTORY][QKV_WIDTH] of earlier projections.

const KEY_WIDTH = KEY_HEADS * HEAD_SIZE;
const VALUE_WIDTH = VALUE_HEADS * HEAD_SIZE;
const QKV_WIDTH = 2u * KEY_WIDTH + VALUE_WIDTH;
const HEAD_CHUNKS = HEAD_SIZE / 4u;
const HISTORY = TAPS - 1u;

fn key_head_of(value_head: u32) -> u32 {
#if CYCLES_KEY_HEADS
    return value_head % KEY_HEADS;
#else
    return value_head / (VALUE_HEADS / KEY_HEADS);
#endif
}

// Where a state starts, in chunks of four floats.
fn state_start(page: u32) -> u32 {
    return page * (STATE_FLOATS / 4u);
}

// Where a state keeps the projection of the token at `position`, in chunks.
fn history_start(page: u32, position: u32) -> u32 {
    return state_start(page) + VALUE_WIDTH * HEAD_CHUNKS + position % HISTORY * (QKV_WIDTH / 4u);
}
