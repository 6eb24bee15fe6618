// Adds the CPU's sum and the partial sums of the GPU's lanes to the residual stream. It leaves the
// partial sums zero for the next layer. A workgroup takes COLUMNS chunks, and deals out their slices.

#buffer write residual: array<vec4<f32>> // [token][chunks]
#if FIRST
#buffer write first: array<vec4<f32>> // [token][SLICES][chunks]
#endif
#if SECOND
#buffer write second: array<vec4<f32>> // [token][SLICES][chunks]
#endif
#if CPU_LANE
#buffer read cpu_sum: array<vec4<f32>> // [token][chunks]
#endif
#param chunks

const HANDS = THREADS / COLUMNS;

var<workgroup> totals: array<vec4<f32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let token = workgroup.y;
    let chunk = workgroup.x * COLUMNS + id % COLUMNS;
    var total = vec4(0.0);
#if CPU_LANE
    // The CPU's sum may come over the bus, so it is loaded first.
    if id < COLUMNS && chunk < params.chunks {
        total = cpu_sum[token * params.chunks + chunk];
    }
#endif
#unroll step STEPS
    let slice = step * HANDS + id / COLUMNS;
    let at = (token * SLICES + slice) * params.chunks + chunk;
    if slice < SLICES && chunk < params.chunks {
#if FIRST
        total += first[at];
        first[at] = vec4(0.0);
#endif
#if SECOND
        total += second[at];
        second[at] = vec4(0.0);
#endif
    }
#end
    totals[id] = total;
    workgroupBarrier();
    if id < COLUMNS && chunk < params.chunks {
        for (var hand = 1u; hand < HANDS; hand++) {
            total += totals[hand * COLUMNS + id];
        }
        residual[token * params.chunks + chunk] += total;
    }
}
