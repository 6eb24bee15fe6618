// Activates a layer's gates, and multiplies them by that layer's embedding of each token: the RMS norm of its part of the
// projection, plus its part of the table's row. A workgroup has one token, and a thread four values.

#import activation
#import threads

#buffer write gates: array<vec4<f32>> // [token][gate_pitch / 4]
#buffer read projections: array<vec4<f32>> // [token][row_chunks], from first_chunk on
#buffer read table_rows: array<vec4<f32>> // the same
#buffer read norm_weights: array<vec4<f32>> // [CHUNKS]
#param gate_pitch
#param row_chunks
#param first_chunk
#param epsilon: f32

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let id = thread_id(thread);
    let at = workgroup.y * params.row_chunks + params.first_chunk + min(id, CHUNKS - 1u);
    let projected = select(vec4(0.0), projections[at], id < CHUNKS);
    let squares = reduce(thread, vec4(dot(projected, projected)), THREADS, SUM).x;
    if id < CHUNKS {
        let embedding = projected * inverseSqrt(squares / f32(4u * CHUNKS) + params.epsilon) * norm_weights[id] + table_rows[at];
        let own = gates[workgroup.y * params.gate_pitch / 4u + id];
        let activated = vec4(activate(own.x), activate(own.y), activate(own.z), activate(own.w));
        gates[workgroup.y * params.gate_pitch / 4u + id] = activated * embedding;
    }
}
