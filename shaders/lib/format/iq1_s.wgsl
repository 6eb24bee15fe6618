#import codebook

const SIGNED = true;
const SPLIT_SCALES = false;

struct Raw { indices: u32, rest: u32, block_scale: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let rests = 4u * row + groups;
    return Raw(weight_word(4u * row + group), load_short(rests, group), load_short(rests + groups / 2u, group / 8u));
}

fn decode(raw: Raw) -> Group {
    let bytes = shifted_runs(raw.indices, raw.rest, vec4((raw.rest >> 15u) & 1u));
    return scaled_group(bytes, vec2((raw.rest >> 12u) & 7u), 0.125 * unpack_halves(raw.block_scale).x);
}
