#import sixteen_bits

fn widen(pair: u32) -> vec2<f32> {
    return bitcast<vec2<f32>>(vec2(pair << 16u, pair & 0xffff0000u));
}
