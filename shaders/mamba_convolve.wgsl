// Readies each token for Mamba-2. It convolves x, B and C, adds the bias and applies SiLU, and works out each head's step.
// A thread has four channels of one token.

#import convolution
#import mamba
#import sigmoid

#buffer read decay: array<vec4<f32>> // [HEADS] of (rate, bias, D, 0)
#buffer write convolved: array<vec4<f32>> // [token][convolved_pitch / 4]
#param convolved_pitch

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let token = id.y;
    let start = token * params.convolved_pitch / 4u;
    if id.x < CHANNELS / 4u {
        // The biases follow the taps.
        let sums = convolve(token, id.x) + convolution[TAPS * (CHANNELS / 4u) + id.x];
        convolved[start + id.x] = sums * sigmoid(sums);
    }
    if id.x < HEADS {
        let own = decay[id.x];
        let time_step = softplus(projected_value(token, CHANNELS + INNER_WIDTH + id.x) + own.y);
        convolved[start + CHANNELS / 4u + id.x] = vec4(exp(own.x * time_step), time_step, own.z, 0.0);
    }
}
