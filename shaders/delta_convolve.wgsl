// Readies each token for the delta rule. It convolves Q, K and V over the last TAPS tokens, applies SiLU, and scales the
// queries and keys to their lengths. A workgroup has one head of one token, and a thread four of its values.

#import convolution
#import delta_net
#import sigmoid
#import threads

#buffer read decay: array<vec2<f32>> // [VALUE_HEADS] of (rate, bias)
#buffer write convolved: array<vec4<f32>> // [token][convolved_pitch / 4]
#param convolved_pitch
#param length_epsilon: f32

// What a value head's state is multiplied by, and its beta.
fn step_sizes(token: u32, head: u32) -> vec2<f32> {
    let beta = projected_value(token, QKV_WIDTH + VALUE_WIDTH + head);
    let alpha = projected_value(token, QKV_WIDTH + VALUE_WIDTH + VALUE_HEADS + head);
    return vec2(exp(decay[head].x * softplus(alpha + decay[head].y)), sigmoid(vec4(beta)).x);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let id = thread_id(thread);
    let head = workgroup.x;
    let token = workgroup.y;
    let chunk = head * HEAD_CHUNKS + min(id, HEAD_CHUNKS - 1u);
    let sums = convolve(token, chunk);
    let values = sums * sigmoid(sums);
    let squares = reduce(thread, vec4(select(0.0, dot(values, values), id < HEAD_CHUNKS)), THREADS, SUM).x;
    let to_length = inverseSqrt(squares + params.length_epsilon) * select(1.0, inverseSqrt(f32(HEAD_SIZE)), head < KEY_HEADS);

    let start = token * params.convolved_pitch / 4u;
    if id < HEAD_CHUNKS {
        convolved[start + chunk] = values * select(1.0, to_length, head < 2u * KEY_HEADS);
    }
    if id == 0u && head < VALUE_HEADS {
        convolved[start + QKV_WIDTH / 4u + head] = vec4(step_sizes(token, head), 0.0, 0.0);
    }
}
