// Adds the partial sums of the GPU's lanes, then the CPU's, to the residual stream. It leaves the
// partial sums zero for the next layer.

#buffer write residual: array<vec4<f32>> // [chunks]
#if SLICES
#buffer write partials: array<vec4<f32>> // [SLICES][chunks]
#endif
#if CPU_LANE
#buffer read cpu_sum: array<vec4<f32>> // [chunks]
#endif
#param chunks

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= params.chunks {
        return;
    }
    var total = vec4(0.0);
#unroll slice SLICES
    total += partials[slice * params.chunks + id.x];
#end
#unroll slice SLICES
    partials[slice * params.chunks + id.x] = vec4(0.0);
#end
#if CPU_LANE
    total += cpu_sum[id.x];
#endif
    residual[id.x] += total;
}
