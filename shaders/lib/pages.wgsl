// A layer's KV cache is [page][CACHED_HEADS][PAGE_TOKENS] of heads: KV_HEADS of keys, and then as many of values, unless the
// keys serve as those too.

const FIRST_VALUE_HEAD = CACHED_HEADS - KV_HEADS;

// The index of a head in the cache.
fn cache_index(page: u32, head: u32, position: u32) -> u32 {
    return (page * CACHED_HEADS + head) * PAGE_TOKENS + position % PAGE_TOKENS;
}
