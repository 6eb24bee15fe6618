// out = result, or out += result. With CAPPED, the result is first held softly within a cap.

#if BIASED
#import bias
#endif

#buffer write out: array<vec2<f32>> // [token][out_pitch / 2]
#param out_pitch
#param first_row
#if CAPPED
#param cap: f32

// cap * tanh(value / cap), since a GPU's own `tanh` may be coarse. A value that is not finite stays so.
fn capped(values: vec2<f32>) -> vec2<f32> {
    let grown = exp(clamp(2.0 * values / params.cap, vec2(-40.0), vec2(40.0)));
    let is_finite = (bitcast<vec2<u32>>(values) << vec2(1u)) < vec2(0xff000000u);
    return select(values, params.cap * (1.0 - 2.0 / (grown + 1.0)), is_finite);
}
#endif

fn place_in_out(token: u32, pair: u32) -> u32 {
    return (token * params.out_pitch + params.first_row) / 2u + pair;
}

// What the result is added to. A kernel may load it early, and then call `epilogue_with`.
fn operand_of(token: u32, pair: u32) -> vec2<f32> {
#if ADD
    return out[place_in_out(token, pair)];
#else
    return vec2(0.0);
#endif
}

fn epilogue_with(token: u32, pair: u32, product: vec2<f32>, operand: vec2<f32>) {
    var result = product;
#if BIASED
    result += pair_biases(pair_indices(pair));
#endif
#if CAPPED
    result = capped(result);
#endif
#if ADD
    result += operand;
#endif
    out[place_in_out(token, pair)] = result;
}

fn epilogue(token: u32, pair: u32, product: vec2<f32>) {
    epilogue_with(token, pair, product, operand_of(token, pair));
}
