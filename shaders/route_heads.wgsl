// Routes every token to each of TOP_K heads. The products that multiply a token by each of its experts then multiply each
// head by its own matrix.

#import batch
#import experts

#buffer write routes: array<Route> // [token][ROUTE_PITCH]
#buffer write expert_batches: array<ExpertBatch> // [head]
#buffer write token_ids: array<u32> // [head][token_id_pitch]
#param token_id_pitch

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let head = id.x;
    let token = id.y;
    if head >= TOP_K {
        return;
    }
    routes[token * ROUTE_PITCH + head] = Route(head, 1.0, head, CACHED);
    token_ids[head * params.token_id_pitch + token] = token * TOP_K + head;
    if token == 0u {
        expert_batches[head] = ExpertBatch(head, batch.tokens, ABSENT, 0u);
    }
}
