// out = result, or out += result.

#buffer write out: array<vec2<f32>> // [token][out_pitch / 2]
#param out_pitch
#param first_row

fn finish(token: u32, pair: u32, result: vec2<f32>) {
    let at = (token * params.out_pitch + params.first_row) / 2u + pair;
#if ADD
    out[at] += result;
#else
    out[at] = result;
#endif
}
