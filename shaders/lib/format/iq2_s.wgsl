#import codebook

const SIGNED = true;
const SPLIT_SCALES = true;

struct Raw { indices: u32, signs: u32, rest: u32, scales: u32, block_scale: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let rests = 4u * row + 2u * groups;
    return Raw(
        weight_word(4u * row + group),
        weight_word(4u * row + groups + group),
        load_byte(rests, group),
        load_byte(rests + groups / 4u, group),
        load_short(rests + groups / 2u, group / 8u),
    );
}

fn decode(raw: Raw) -> Group {
    let bytes = with_signs(look_up_runs(raw.indices, raw.rest, LEAST_LEVEL), raw.signs);
    return scaled_group(bytes, two_nibbles(raw.scales), 0.125 * unpack_halves(raw.block_scale).x);
}
