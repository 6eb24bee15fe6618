// Multiplies Mamba-2's output by SiLU of its gate, and then takes the RMS norm of each group.
// A workgroup has one group of one token.

#import mamba
#import sigmoid
#import threads

#buffer read projected: array<vec4<f32>> // [token][projected_pitch / 4]
#buffer read norm_weights: array<vec4<f32>> // [INNER_WIDTH / 4]
#buffer write out: array<vec4<f32>> // [token][INNER_WIDTH / 4]
#param projected_pitch
#param epsilon: f32

const GROUP_CHUNKS = INNER_WIDTH / GROUP_COUNT / 4u;

fn gated(token: u32, chunk: u32) -> vec4<f32> {
    let gates = projected[(token * params.projected_pitch + CHANNELS) / 4u + chunk];
    return out[token * (INNER_WIDTH / 4u) + chunk] * gates * sigmoid(gates);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let token = workgroup.y;
    let first = workgroup.x * GROUP_CHUNKS + thread_id(thread);
    let end = (workgroup.x + 1u) * GROUP_CHUNKS;
    var squares = 0.0;
    for (var chunk = first; chunk < end; chunk += THREADS) {
        let values = gated(token, chunk);
        squares += dot(values, values);
    }
    let factor = inverseSqrt(reduce(thread, vec4(squares), THREADS, SUM).x / f32(4u * GROUP_CHUNKS) + params.epsilon);
    for (var chunk = first; chunk < end; chunk += THREADS) {
        out[token * (INNER_WIDTH / 4u) + chunk] = gated(token, chunk) * factor * norm_weights[chunk];
    }
}
