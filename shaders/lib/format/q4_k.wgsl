#import quantised

const SIGNED = false;
const SPLIT_SCALES = false;

struct Raw { nibbles: vec4<u32>, header: vec4<u32>, index_in_block: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    return Raw(weight_chunk(row + group), weight_chunk(row + groups + group / 8u), group % 8u);
}

fn decode(raw: Raw) -> Group {
    return q4_k_group(raw.nibbles, raw.header, raw.index_in_block);
}
