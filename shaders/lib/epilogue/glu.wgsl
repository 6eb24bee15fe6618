// out = activate(gate) * up, where a pair is one neuron's gate and up.

#import activation
#if BIASED
#import bias
#endif

#buffer write out: array<f32> // [token][out_pitch]
#param out_pitch

fn epilogue(token: u32, neuron: u32, product: vec2<f32>) {
    var result = product;
#if BIASED
    // The biases of all the gates come before those of the up rows.
    result += pair_biases(vec2(neuron, neuron + pair_count()));
#endif
    out[token * params.out_pitch + neuron] = activate(result.x) * up_factor(result.y);
}
