#import codebook

const SIGNED = true;
const SPLIT_SCALES = false;

struct Raw { indices: vec2<u32>, signs: u32, ninth_bits: u32, scale: u32, block_scale: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let indices = 4u * row + 2u * group;
    let signs = 4u * row + 2u * groups;
    let scales = signs + groups + groups / 4u;
    return Raw(
        vec2(weight_word(indices), weight_word(indices + 1u)),
        weight_word(signs + group),
        load_byte(signs + groups, group),
        weight_word(scales + group / 8u) >> (4u * (group % 8u)),
        load_short(scales + groups / 8u, group / 8u),
    );
}

// The low byte of an index picks a word, and its ninth bit that word's low or high nibbles.
fn magnitudes_of(indices: u32, ninth_bits: u32) -> vec4<u32> {
    return low_nibbles(look_up_words(indices) >> ((vec4(ninth_bits << 2u) >> vec4(0u, 1u, 2u, 3u)) & vec4(4u)));
}

fn decode(raw: Raw) -> Group {
    let magnitudes =
        Bytes(magnitudes_of(raw.indices.x, raw.ninth_bits), magnitudes_of(raw.indices.y, raw.ninth_bits >> 4u));
    return scaled_group(with_signs(magnitudes, raw.signs), vec2(raw.scale & 0xfu), unpack_halves(raw.block_scale).x);
}
