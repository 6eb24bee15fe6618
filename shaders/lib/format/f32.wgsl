alias Raw = Floats;

fn fetch(row: u32, groups: u32, group: u32) -> Raw {
    var raw: Raw;
#unroll chunk 8
    raw[chunk] = bitcast<vec4<f32>>(weight_chunk(row + 8u * group + chunk));
#end
    return raw;
}

fn floats(raw: Raw) -> Floats {
    return raw;
}
