// Writes the expert batches in the order that `group` will give them, before any token is routed, as if each expert
// had a token. So the first experts that the cache lacks can be uploaded while the layer's mixer runs.

#import shards

#buffer write expert_batches: array<ExpertBatch>

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32) {
    var slot = ABSENT;
    if id < EXPERTS {
        slot = cache_entries[params.first_cache_entry + id].slot;
    }
    let expert_batch = expert_batch_of(id, slot);
    if id < EXPERTS {
        expert_batches[expert_batch] = ExpertBatch(id, 1u, ABSENT, 0u);
    }
}
