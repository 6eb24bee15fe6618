#import quantised

const SIGNED = false;
const SPLIT_SCALES = false;

const EACH_NIBBLE = vec4(0x11111111u);

struct Raw { nibbles: vec4<u32>, exponent: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    return Raw(weight_chunk(row + group), weight_word(4u * (row + groups) + group / 4u) >> (8u * (group % 4u)));
}

// A nibble's low three bits stand for 0, 1, 2, 3, 4, 6, 8 or 12. That is their own value, plus what it has above 4,
// plus 2 for the last. Each sum fits its nibble, so one operation serves eight weights.
fn magnitudes_of(nibbles: vec4<u32>) -> vec4<u32> {
    let above_four = nibbles & (((nibbles >> vec4(2u)) & EACH_NIBBLE) * 3u);
    return (nibbles & (7u * EACH_NIBBLE)) + above_four + (above_four & (2u * above_four) & (2u * EACH_NIBBLE));
}

// The bytes are raised by 12, so that none is negative.
// The least exponent gives 0 and not 2⁻¹²⁸, which a GPU may flush to 0 anyway.
fn decode(raw: Raw) -> Group {
    let scale = 0.5 * bitcast<f32>((raw.exponent << 23u) & 0x7f800000u);
    let all = magnitudes_of(raw.nibbles);
    let negative = all & (((raw.nibbles >> vec4(3u)) & EACH_NIBBLE) * 15u);
    let low = low_nibbles(all) + 0x0c0c0c0cu - 2u * low_nibbles(negative);
    let high = high_nibbles(all) + 0x0c0c0c0cu - 2u * high_nibbles(negative);
    return Group(low, high, vec2(scale), vec2(12.0 * scale));
}
