// Routes a GEMV: each row of the grid runs one route, if the expert is in this call's expert shard.
// Routes are numbered token * TOP_K + choice.

#import batch
#import experts

#buffer read routes: array<Route> // [token][ROUTE_PITCH]
#param first_route
#param first_expert
#param end_expert
#param expert_chunks

var<private> taken: Route;
var<private> choice: u32;
var<private> expert_start: u32;

fn route_at(index: u32) -> Route {
    return routes[index / TOP_K * ROUTE_PITCH + index % TOP_K];
}

// Selects route `index`, and says whether this workgroup runs it. All of its threads agree.
fn take_route(index: u32) -> bool {
    let route = route_at(min(index, batch.tokens * TOP_K - 1u));
    taken = route;
    expert_start = route.slot * params.expert_chunks;
    var runs = index < batch.tokens * TOP_K && route.source != ON_HOST;
#if FILLS
    runs &= route.source != REUSED;
#endif
    return runs && route.expert >= params.first_expert && route.expert < params.end_expert;
}

// The route that this workgroup runs after `index` and before `end`, or ABSENT.
// Only the workgroup that fills part of a slot knows when it is there, so it also runs the routes that reuse it.
fn next_route(index: u32, end: u32) -> u32 {
#if FILLS
    let last = select(0u, min(end, batch.tokens * TOP_K), taken.source == UPLOADED);
    for (var other = (index / TOP_K + 1u) * TOP_K; other < last; other++) {
        if route_at(other).expert == taken.expert {
            return other;
        }
    }
#endif
    return ABSENT;
}

#if FILLS
#buffer read host_copy: array<vec4<u32>>
#if PREFETCHED
#buffer read prefetched: array<vec4<u32>> // see prefetch.wgsl
#param prefetched_chunks
#endif

// A chunk of the missed expert, from as near as it has come.
fn missed_chunk(at: u32) -> vec4<u32> {
#if PREFETCHED
    if at < params.prefetched_chunks && prefetched[0].x == taken.expert {
        return prefetched[1u + at];
    }
#endif
    return host_copy[(taken.expert - params.first_expert) * params.expert_chunks + at];
}

// A workgroup copies its own pairs of a missed expert into the cache, and then reads them as it would a hit.
// So the bus and the arithmetic overlap, and a hit and a miss give the same bits. Every thread must call it.
fn fill(id: u32, first_pair: u32, end_pair: u32) {
    let end = select(0u, params.matrix_start + end_pair * params.pair_stride, taken.source == UPLOADED);
    for (var at = params.matrix_start + first_pair * params.pair_stride + id; at < end; at += 4u * THREADS) {
        // Four loads in flight hide the bus's latency.
        var loaded: array<vec4<u32>, 4>;
#unroll step 4
        if at + step * THREADS < end {
            loaded[step] = missed_chunk(at + step * THREADS);
        }
#end
#unroll step 4
        if at + step * THREADS < end {
            weights[expert_start + at + step * THREADS] = loaded[step];
        }
#end
    }
    storageBarrier();
}
#endif
