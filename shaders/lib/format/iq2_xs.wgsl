#import codebook

const SIGNED = true;
const SPLIT_SCALES = true;

struct Raw { indices: u32, signs: u32, scales: u32, block_scale: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let scales = 4u * row + 2u * groups;
    return Raw(
        weight_word(4u * row + group),
        weight_word(4u * row + groups + group),
        load_byte(scales, group),
        load_short(scales + groups / 4u, group / 8u),
    );
}

fn decode(raw: Raw) -> Group {
    let bytes = with_signs(look_up_runs(raw.indices, raw.signs >> 28u, LEAST_LEVEL), from_even_signs(raw.signs));
    return scaled_group(bytes, two_nibbles(raw.scales), 0.125 * unpack_halves(raw.block_scale).x);
}
