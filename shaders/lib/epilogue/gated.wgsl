// out = activate(out) * result: the up rows, once the gates are in `out`.

#import activation
#if BIASED
#import bias
#endif
#if MASKED
#import mask
#endif

#buffer write out: array<vec2<f32>> // [token][out_pitch / 2]
#param out_pitch

fn epilogue(token: u32, pair: u32, product: vec2<f32>) {
    var result = product;
#if BIASED
    result += pair_biases(pair_indices(pair));
#endif
    let at = token * params.out_pitch / 2u + pair;
    let gates = out[at];
    var hidden = vec2(activate(gates.x) * up_factor(result.x), activate(gates.y) * up_factor(result.y));
#if MASKED
    hidden = select(vec2(0.0), hidden, vec2(is_selected(token, 2u * pair), is_selected(token, 2u * pair + 1u)));
#endif
    out[at] = hidden;
}
