#import codebook

const SIGNED = true;
const SPLIT_SCALES = true;

struct Raw { indices: u32, rest: u32, header: vec2<u32>, index_in_block: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let rests = 4u * row + groups;
    let header = rests + groups / 2u + group / 8u * 2u;
    return Raw(
        weight_word(4u * row + group),
        load_short(rests, group),
        vec2(weight_word(header), weight_word(header + 1u)),
        group % 8u,
    );
}

fn decode(raw: Raw) -> Group {
    let bytes = shifted_runs(raw.indices, raw.rest, (vec4(raw.rest) >> vec4(12u, 13u, 14u, 15u)) & vec4(1u));
    let four_groups = select(raw.header.x, (raw.header.x >> 24u) | (raw.header.y << 8u), raw.index_in_block >= 4u);
    let fields = four_groups >> (6u * (raw.index_in_block % 4u));
    return scaled_group(bytes, vec2(fields, fields >> 3u) & vec2(7u), 0.125 * unpack_halves(raw.header.y).y);
}
