// What the quantised formats share. Each provides `decode`, and says whether its bytes are SIGNED
// and whether its halves have SPLIT_SCALES and offsets. Signed bytes have no offset.

// 32 weights, a byte each: weight = scale * byte - offset.
struct Group {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: vec2<f32>, // of `low` and of `high`
    offset: vec2<f32>,
}

fn low_nibbles(packed: vec4<u32>) -> vec4<u32> {
    return packed & vec4(0x0f0f0f0fu);
}

fn high_nibbles(packed: vec4<u32>) -> vec4<u32> {
    return (packed >> vec4(4u)) & vec4(0x0f0f0f0fu);
}

fn nibble_group(nibbles: vec4<u32>, scale: f32, offset: f32) -> Group {
    return Group(low_nibbles(nibbles), high_nibbles(nibbles), vec2(scale), vec2(offset));
}

fn with_fifth_bits(group: Group, top_bits: u32) -> Group {
    let low = (vec4(top_bits) << vec4(4u, 3u, 2u, 1u)) & vec4(0x10101010u);
    let high = (vec4(top_bits) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x10101010u);
    return Group(group.low | low, group.high | high, group.scale, group.offset);
}

fn q4_k_group(nibbles: vec4<u32>, header: vec4<u32>, index_in_block: u32) -> Group {
    let byte = (select(header.y, header.z, index_in_block >= 4u) >> (8u * (index_in_block % 4u))) & 0xffu;
    let minimum = (byte >> 6u) | (((header.w >> (4u * index_in_block)) & 0xfu) << 2u);
    let factors = unpack_halves(header.x) * vec2(f32(byte & 0x3fu), f32(minimum));
    return nibble_group(nibbles, factors.x, factors.y);
}

// Each byte goes into the mantissa of 256.0: integer-to-float conversion runs at an eighth of the
// rate of these bit operations on NVIDIA.
fn word_floats(word: u32, scale: f32, offset: f32) -> vec4<f32> {
    let bytes = select(word, word ^ 0x80808080u, SIGNED);
    let spread = vec4(bytes << 15u, bytes << 7u, bytes >> 1u, bytes >> 9u);
    let raised = bitcast<vec4<f32>>((spread & vec4(0x007f8000u)) | vec4(0x43800000u));
    return fma(raised, vec4(scale), vec4(-fma(select(256.0, 384.0, SIGNED), scale, offset)));
}

fn floats(raw: Raw) -> Floats {
    let group = decode(raw);
    var values: Floats;
#unroll word 4
    values[word] = word_floats(group.low[word], group.scale.x, group.offset.x);
    values[word + 4u] = word_floats(group.high[word], group.scale.y, group.offset.y);
#end
    return values;
}
