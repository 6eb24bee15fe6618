// Adds a bias to each token's row.

#buffer read biases: array<vec4<f32>> // [columns / 4]
#buffer write out: array<vec4<f32>> // [token][out_pitch / 4]
#param out_pitch
#param columns

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < params.columns / 4u {
        out[id.y * params.out_pitch / 4u + id.x] += biases[id.x];
    }
}
