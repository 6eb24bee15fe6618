// Copies part of a guessed expert from its host copy to VRAM, in some further workgroups of another kernel.
// A barrier follows every dispatch, so only what shares a dispatch with the kernel can use the bus while it runs.

#buffer read next_host_copy: array<vec4<u32>> // [expert][next_expert_chunks]
// The first word is the guessed expert, or ABSENT. Its chunks follow the first chunk.
#buffer write next_prefetched: array<vec4<u32>>
#param next_expert_chunks
// The part of the expert that this dispatch copies, and the workgroups that do it.
#param first_prefetched
#param end_prefetched
#param prefetching_workgroups

fn prefetch(id: u32, workgroup: u32) {
    let expert = next_prefetched[0].x;
    let end = select(params.end_prefetched, 0u, expert == ABSENT);
    let first = params.first_prefetched + workgroup * PREFETCH_LOADS * THREADS + id;
    var loaded: array<vec4<u32>, PREFETCH_LOADS>;
#unroll step PREFETCH_LOADS
    if first + step * THREADS < end {
        loaded[step] = next_host_copy[expert * params.next_expert_chunks + first + step * THREADS];
    }
#end
#unroll step PREFETCH_LOADS
    if first + step * THREADS < end {
        next_prefetched[1u + first + step * THREADS] = loaded[step];
    }
#end
}
