// Takes the RMS norm of each head of the delta rule's output, and multiplies it by SiLU of its gate, or with
// SIGMOID_GATE by its sigmoid.
// A workgroup has one head of one token, and a thread four of its values.

#import delta_net
#import sigmoid
#import threads

#buffer read projected: array<vec4<f32>> // [token][projected_pitch / 4]
#buffer read norm_weights: array<vec4<f32>> // [HEAD_CHUNKS]
#buffer write out: array<vec4<f32>> // [token][VALUE_WIDTH / 4]
#param projected_pitch
#param epsilon: f32

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let id = thread_id(thread);
    let chunk = workgroup.x * HEAD_CHUNKS + id;
    let at = workgroup.y * (VALUE_WIDTH / 4u) + chunk;
    var values = vec4(0.0);
    if id < HEAD_CHUNKS {
        values = out[at];
    }
    let squares = reduce(thread, vec4(dot(values, values)), THREADS, SUM).x;
    if id < HEAD_CHUNKS {
        let gates = projected[(workgroup.y * params.projected_pitch + QKV_WIDTH) / 4u + chunk];
        let normalised = values * inverseSqrt(squares / f32(HEAD_SIZE) + params.epsilon) * norm_weights[id];
#if SIGMOID_GATE
        out[at] = normalised * sigmoid(gates);
#else
        out[at] = normalised * gates * sigmoid(gates);
#endif
    }
}
