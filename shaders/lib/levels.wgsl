// The IQ4 formats, whose nibbles stand for one of 16 uneven levels.
//
// WGSL has no byte shuffle, and a table in memory would cost a load for every weight. So the nibbles
// are turned into four planes of 32 bits, where one logical operation serves the whole group. Each
// bit of a level is a function of those planes, and with constant levels most of it folds away.

#import quantised

alias Levels = array<vec4<i32>, 4>;

const IQ4_LEVELS =
    Levels(vec4(-127, -104, -83, -65), vec4(-49, -35, -22, -10), vec4(1, 13, 25, 38), vec4(53, 69, 89, 113));

fn choose(mask: u32, if_clear: vec4<u32>, if_set: vec4<u32>) -> vec4<u32> {
    return (if_clear & vec4(~mask)) | (if_set & vec4(mask));
}

// Within each nibble's place, bit `i` of word `j` becomes bit `j` of word `i`.
fn transpose_bits(words: vec4<u32>) -> vec4<u32> {
    let near = choose(0xaaaaaaaau, words.xxzz >> vec4(0u, 1u, 0u, 1u), words.yyww << vec4(1u, 0u, 1u, 0u));
    return choose(0xccccccccu, near.xyxy >> vec4(0u, 0u, 2u, 2u), near.zwzw << vec4(2u, 2u, 0u, 0u));
}

// Four bits of a level from bit `first` on, each filling a word.
fn level_bits(level: i32, first: u32) -> vec4<u32> {
    return vec4(0u) - ((vec4(bitcast<u32>(level) >> first) >> vec4(0u, 1u, 2u, 3u)) & vec4(1u));
}

fn among_four(planes: vec4<u32>, levels: vec4<i32>, first: u32) -> vec4<u32> {
    let lower = choose(planes.x, level_bits(levels.x, first), level_bits(levels.y, first));
    return choose(planes.y, lower, choose(planes.x, level_bits(levels.z, first), level_bits(levels.w, first)));
}

// In each nibble's place, four bits of its level from bit `first` on.
fn level_nibbles(planes: vec4<u32>, levels: Levels, first: u32) -> vec4<u32> {
    let lower = choose(planes.z, among_four(planes, levels[0], first), among_four(planes, levels[1], first));
    let upper = choose(planes.z, among_four(planes, levels[2], first), among_four(planes, levels[3], first));
    return transpose_bits(choose(planes.w, lower, upper));
}

fn level_group(nibbles: vec4<u32>, levels: Levels, scale: f32, offset: f32) -> Group {
    let planes = transpose_bits(nibbles);
    let bottoms = level_nibbles(planes, levels, 0u);
    let tops = level_nibbles(planes, levels, 4u);
    let low = choose(0xf0f0f0f0u, bottoms, tops << vec4(4u));
    return Group(low, choose(0xf0f0f0f0u, bottoms >> vec4(4u), tops), vec2(scale), vec2(offset));
}
