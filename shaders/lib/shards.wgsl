// A layer's cache of experts, for kernels that have a thread for each expert.

#import experts

#buffer write cache_entries: array<CacheEntry> // [layer][EXPERTS]
#param first_cache_entry
#param shard_experts

// The kernel's copy of the layer's cache entries.
var<workgroup> found: array<CacheEntry, EXPERTS>;
// The experts of each shard that give up their slots, in turn.
var<workgroup> victims: array<u32, EXPERTS>;

// The range of experts in this expert's shard, as (first, end).
fn shard_of(expert: u32) -> vec2<u32> {
    let first = expert - expert % params.shard_experts;
    return vec2(first, min(first + params.shard_experts, EXPERTS));
}
