// What the kernels of the delta rule agree on. Needs KEY_HEADS, VALUE_HEADS and HEAD_SIZE.
//
// A token's projection is [q | k | v | z | beta | alpha], and its convolved row is [q | k | v | (decay, beta, 0, 0) of
// each value head], and then what lib/delta_tiles.wgsl adds.
// A state's matrices are [VALUE_HEADS][value][key].

#import recurrent_state

const KEY_WIDTH = KEY_HEADS * HEAD_SIZE;
const VALUE_WIDTH = VALUE_HEADS * HEAD_SIZE;
const QKV_WIDTH = 2u * KEY_WIDTH + VALUE_WIDTH;
const HEAD_CHUNKS = HEAD_SIZE / 4u;

fn key_head_of(value_head: u32) -> u32 {
#if CYCLES_KEY_HEADS
    return value_head % KEY_HEADS;
#else
    return value_head / (VALUE_HEADS / KEY_HEADS);
#endif
}
