// A layer's cache of experts, for kernels that have a thread for each expert.

#import experts
#import ranks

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

// The index of the expert batch of this thread's expert, which has that `slot` or none. In each shard, the cached
// experts come in the order of their slots, and then the others. Every thread must call it.
fn expert_batch_of(id: u32, slot: u32) -> u32 {
    let shard = shard_of(min(id, EXPERTS - 1u));
    return shard.x + select(rank_of(id, u32(slot != ABSENT), shard), slot, slot != ABSENT);
}
