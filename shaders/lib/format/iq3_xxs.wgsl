#import codebook

const SIGNED = true;
const SPLIT_SCALES = false;

struct Raw { indices: vec2<u32>, signs: u32, block_scale: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let indices = 4u * row + 2u * group;
    let signs = 4u * row + 2u * groups;
    return Raw(
        vec2(weight_word(indices), weight_word(indices + 1u)),
        weight_word(signs + group),
        load_short(signs + groups, group / 8u),
    );
}

fn decode(raw: Raw) -> Group {
    let magnitudes = Bytes(look_up_words(raw.indices.x), look_up_words(raw.indices.y));
    let bytes = with_signs(magnitudes, from_even_signs(raw.signs));
    return scaled_group(bytes, vec2(raw.signs >> 28u), 0.25 * unpack_halves(raw.block_scale).x);
}
