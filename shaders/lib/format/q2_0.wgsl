#import quantised

const SIGNED = false;
const SPLIT_SCALES = false;

struct Raw { crumbs: vec4<u32>, scale: u32, index_in_block: u32 }

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    return Raw(weight_chunk(row + group / 2u), load_short(4u * row + 2u * groups, group / 2u), group % 2u);
}

fn decode(raw: Raw) -> Group {
    let crumbs = raw.crumbs >> vec4(4u * raw.index_in_block);
    let scale = vec2(unpack_halves(raw.scale).x);
    return Group(crumbs & vec4(0x03030303u), (crumbs >> vec4(2u)) & vec4(0x03030303u), scale, scale);
}
