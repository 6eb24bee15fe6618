// Appends to the KV cache, two values at a time. With Q8_0, `cache` holds only this batch, which `append` then quantises.

#import batch
#import pages

#buffer write cache: array<u32> // [head][HEAD_SIZE / 2], f16 pairs
#param pool

const HEAD_PAIRS = HEAD_SIZE / 2u;

// `head` counts the cache's heads.
fn append_pair(token: u32, head: u32, pair: u32, values: vec2<f32>) {
#if Q8_0
    let index = token * CACHED_HEADS + head;
#else
    let slot = batch.rows[token].slots[params.pool];
    let index = cache_index(slot / PAGE_TOKENS, head, slot);
#endif
    cache[index * HEAD_PAIRS + pair] = pack2x16float(values);
}
