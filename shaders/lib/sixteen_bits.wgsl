// What the 16-bit float formats share. Each provides `widen`.

alias Raw = array<vec4<u32>, 4>;

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    let at = row + 4u * group;
    return Raw(weight_chunk(at), weight_chunk(at + 1u), weight_chunk(at + 2u), weight_chunk(at + 3u));
}

fn floats(raw: Raw) -> Floats {
    var values: Floats;
#unroll chunk 4
    values[2u * chunk] = vec4(widen(raw[chunk].x), widen(raw[chunk].y));
    values[2u * chunk + 1u] = vec4(widen(raw[chunk].z), widen(raw[chunk].w));
#end
    return values;
}
