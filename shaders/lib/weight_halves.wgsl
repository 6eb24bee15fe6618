// Decodes a group of weights to f16.

#import weights

alias Halves = array<vec4<f16>, 8>;

#if QUANTISED
// Each byte goes into the mantissa of 16.0, where it counts 64ths. That spares a conversion from f32 for each weight,
// which is slow on NVIDIA, and keeps small scales out of f16's subnormals.
fn word_halves(word: u32, scale_of_64: vec2<f16>, offset: vec2<f16>) -> vec4<f16> {
    let bytes = select(word, word ^ 0x80808080u, SIGNED);
    let zero = vec2(select(16.0h, 18.0h, SIGNED));
    let even = fma(bitcast<vec2<f16>>((bytes & 0x00ff00ffu) | 0x4c004c00u) - zero, scale_of_64, offset);
    let odd = fma(bitcast<vec2<f16>>(((bytes >> 8u) & 0x00ff00ffu) | 0x4c004c00u) - zero, scale_of_64, offset);
    return vec4(even.x, odd.x, even.y, odd.y);
}

fn weight_halves(raw: Raw) -> Halves {
    let group = decode(raw);
    let scales = vec2<f16>(64.0 * group.scale);
    let offsets = vec2<f16>(-group.offset);
    var values: Halves;
#unroll word 4
    values[word] = word_halves(group.low[word], scales.xx, offsets.xx);
    values[word + 4u] = word_halves(group.high[word], scales.yy, offsets.yy);
#end
    return values;
}
#else
fn weight_halves(raw: Raw) -> Halves {
    let wide = floats(raw);
    var values: Halves;
#unroll chunk 8
    values[chunk] = vec4<f16>(wide[chunk]);
#end
    return values;
}
#endif
