#import quantised

const SIGNED = false;
const SPLIT_SCALES = false;

struct Raw { nibbles: vec4<u32>, fifth_bits: u32, scale: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let fifth_bits = 4u * (row + groups);
    return Raw(weight_chunk(row + group), weight_word(fifth_bits + group), load_short(fifth_bits + groups, group));
}

fn decode(raw: Raw) -> Group {
    let low = (vec4(raw.fifth_bits) << vec4(4u, 3u, 2u, 1u)) & vec4(0x10101010u);
    let high = (vec4(raw.fifth_bits) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x10101010u);
    let scale = unpack2x16float(raw.scale).x;
    return Group(low_nibbles(raw.nibbles) | low, high_nibbles(raw.nibbles) | high, vec2(scale), 16.0 * scale);
}
