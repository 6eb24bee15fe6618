// Uploads the experts of some expert batches from their host copy into a run of experts in VRAM, if any token uses
// them. With KEEP, moves those that are to stay from the run into the cache.

#import batch
#import experts

#buffer read source: array<vec4<u32>>
#buffer write out: array<vec4<u32>>
#buffer read expert_batches: array<ExpertBatch>
#param first_batch
#param first_expert
#param expert_chunks
// The part of the run that this call covers, in chunks of 16 bytes.
#param first_chunk
#param end_chunk
// The call moves nothing unless the batch has from so many tokens up to so many.
#param least_tokens
#param most_tokens

// The source and destination indices of a chunk of the run, or ABSENT if it does not move.
fn journey(at: u32) -> vec2<u32> {
    let expert_batch = expert_batches[params.first_batch + min(at, params.end_chunk - 1u) / params.expert_chunks];
    let within = at % params.expert_chunks;
#if KEEP
    let ends = vec2(at, expert_batch.kept_in * params.expert_chunks + within);
    let moves = expert_batch.kept_in != ABSENT;
#else
    let ends = vec2((expert_batch.expert - params.first_expert) * params.expert_chunks + within, at);
    let moves = expert_batch.tokens > 0u;
#endif
    return select(vec2(ABSENT), ends, moves && at < params.end_chunk);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    if batch.tokens < params.least_tokens || batch.tokens > params.most_tokens {
        return;
    }
    let stride = grid.x * THREADS;
    for (var at = params.first_chunk + id.x; at < params.end_chunk; at += 4u * stride) {
        // Four loads in flight hide the bus's latency.
        var ends: array<vec2<u32>, 4>;
        var loaded: array<vec4<u32>, 4>;
#unroll step 4
        ends[step] = journey(at + step * stride);
        if ends[step].x != ABSENT {
            loaded[step] = source[ends[step].x];
        }
#end
#unroll step 4
        if ends[step].x != ABSENT {
            out[ends[step].y] = loaded[step];
        }
#end
    }
}
