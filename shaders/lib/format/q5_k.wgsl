#import quantised

const SIGNED = false;
const SPLIT_SCALES = false;

struct Raw { nibbles: vec4<u32>, header: vec4<u32>, fifth_bits: u32, index_in_block: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let headers = row + groups;
    let fifth_bits = weight_word(4u * headers + groups / 2u + group);
    return Raw(weight_chunk(row + group), weight_chunk(headers + group / 8u), fifth_bits, group % 8u);
}

fn decode(raw: Raw) -> Group {
    return with_fifth_bits(q4_k_group(raw.nibbles, raw.header, raw.index_in_block), raw.fifth_bits);
}
