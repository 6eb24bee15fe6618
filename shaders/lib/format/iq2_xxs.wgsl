#import codebook

const SIGNED = true;
const SPLIT_SCALES = false;

struct Raw { indices: u32, signs: u32, block_scale: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let signs = 4u * row + groups;
    return Raw(weight_word(4u * row + group), weight_word(signs + group), load_short(signs + groups, group / 8u));
}

fn decode(raw: Raw) -> Group {
    let bytes = with_signs(look_up_runs(raw.indices, 0u, LEAST_LEVEL), from_even_signs(raw.signs));
    return scaled_group(bytes, vec2(raw.signs >> 28u), 0.125 * unpack_halves(raw.block_scale).x);
}
