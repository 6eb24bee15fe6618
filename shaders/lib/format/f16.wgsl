#import sixteen_bits

fn widen(pair: u32) -> vec2<f32> {
    return unpack2x16float(pair);
}
