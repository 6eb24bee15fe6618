// Adds each token's experts to the residual stream by their weights, in the order of its routes.
// It leaves the shared expert's output zero for the next layer.

#import experts

#buffer write residual: array<vec4<f32>> // [token][chunks]
#buffer read routes: array<Route> // [token][ROUTE_PITCH]
#buffer read outputs: array<vec4<f32>> // [token][TOP_K][chunks]
#if SHARED
#buffer write shared_output: array<vec4<f32>> // [token][chunks]
#endif
#if CPU_LANE
#buffer read cpu_sum: array<vec4<f32>> // [token][chunks], already weighted
#endif
#param chunks

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let token = id.y;
    let at = token * params.chunks + id.x;
    if id.x >= params.chunks {
        return;
    }
    var total = vec4(0.0);
#if CPU_LANE
    total = cpu_sum[at];
#endif
#unroll choice TOP_K
    let route = routes[token * ROUTE_PITCH + choice];
    let output = outputs[(token * TOP_K + choice) * params.chunks + id.x];
    total += select(route.weight * output, vec4(0.0), route.source == ON_HOST);
#end
#if SHARED
    total += routes[token * ROUTE_PITCH + TOP_K].weight * shared_output[at];
    shared_output[at] = vec4(0.0);
#endif
    residual[at] += total;
}
