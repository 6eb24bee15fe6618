#import quantised

const SIGNED = false;
const SPLIT_SCALES = false;

struct Raw { nibbles: vec4<u32>, header: vec4<u32>, index_in_block: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    return Raw(weight_chunk(row + group), weight_chunk(row + groups + group / 8u), group % 8u);
}

fn decode(raw: Raw) -> Group {
    let index = raw.index_in_block;
    let byte = (select(raw.header.y, raw.header.z, index >= 4u) >> (8u * (index % 4u))) & 0xffu;
    let minimum = (byte >> 6u) | (((raw.header.w >> (4u * index)) & 0xfu) << 2u);
    let factors = unpack2x16float(raw.header.x) * vec2(f32(byte & 0x3fu), f32(minimum));
    return Group(low_nibbles(raw.nibbles), high_nibbles(raw.nibbles), vec2(factors.x), factors.y);
}
