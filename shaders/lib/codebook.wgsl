// Formats whose indices pick weights from a codebook. `src/gpu/codebooks.rs` lays out its table.

#import quantised

#buffer uniform codebook: array<vec4<u32>, CODEBOOK_CHUNKS>

#if HOLDS_CODEBOOK
// Some GPUs read a uniform one address at a time, and each thread wants another entry.
var<workgroup> held_codebook: array<u32, 4u * CODEBOOK_CHUNKS>;

// Every thread of the workgroup must call it before any decodes.
fn hold_codebook(id: u32) {
    for (var at = id; at < CODEBOOK_CHUNKS; at += THREADS) {
        let chunk = codebook[at];
#unroll word 4
        held_codebook[4u * at + word] = chunk[word];
#end
    }
    workgroupBarrier();
}

fn codebook_word(at: u32) -> u32 {
    return held_codebook[at];
}
#else
fn codebook_word(at: u32) -> u32 {
    return codebook[at / 4u][at % 4u];
}
#endif

const EACH_BYTE = 0x01010101u;

// A byte for each weight of a group.
struct Bytes { low: vec4<u32>, high: vec4<u32> }

fn codebook_words(at: vec4<u32>) -> vec4<u32> {
    return vec4(codebook_word(at.x), codebook_word(at.y), codebook_word(at.z), codebook_word(at.w));
}

// The entries of four weights that a word's four bytes pick.
fn look_up_words(indices: u32) -> vec4<u32> {
    return codebook_words((vec4(indices) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu));
}

// What the low crumb of each byte stands for, above the least level.
fn above_least(digits: vec4<u32>) -> vec4<u32> {
    let is_last = (digits >> vec4(1u)) & vec4(EACH_BYTE);
    return (digits & vec4(3u * EACH_BYTE)) * FIRST_STEP + is_last * (SECOND_STEP - FIRST_STEP);
}

// The entries of eight weights that four indices pick, counted from `least`. The last index ends in the `rest`.
fn look_up_runs(indices: u32, rest: u32, least: u32) -> Bytes {
    let upper = (indices >> 16u) | (rest << 16u);
    let starts = vec4(0u, INDEX_BITS, 2u * INDEX_BITS - 16u, 3u * INDEX_BITS - 16u);
    let own = (vec4(indices, indices, upper, upper) >> starts) & vec4((1u << INDEX_BITS) - 1u);
    let digits = codebook_words(own >> vec4(1u)) >> ((own & vec4(1u)) << vec4(2u));
    let firsts = above_least(digits) + least * EACH_BYTE;
    let seconds = above_least(digits >> vec4(2u)) + least * EACH_BYTE;
    return Bytes(vec4(firsts.x, seconds.x, firsts.y, seconds.y), vec4(firsts.z, seconds.z, firsts.w, seconds.w));
}

fn from_even_signs(word: u32) -> u32 {
    return (word & 0x0fffffffu) ^ (word << 4u);
}

// No magnitude is zero, so no carry leaves its byte.
fn negated(magnitudes: vec4<u32>, signs: vec4<u32>) -> vec4<u32> {
    let ones = signs & vec4(EACH_BYTE);
    return (magnitudes ^ (ones * 0xffu)) + ones;
}

// `scales` are each half's integer as it is stored.
fn scaled_group(bytes: Bytes, scales: vec2<u32>, unit: f32) -> Group {
    return Group(bytes.low, bytes.high, vec2<f32>(2u * scales + 1u) * unit, vec2(0.0));
}

fn with_signs(magnitudes: Bytes, signs: u32) -> Bytes {
    return Bytes(
        negated(magnitudes.low, vec4(signs) >> vec4(0u, 4u, 1u, 5u)),
        negated(magnitudes.high, vec4(signs) >> vec4(2u, 6u, 3u, 7u)),
    );
}

// The weights of IQ1: each run moves up by one, or down if its `shifts` is 1.
// The bytes are raised by 128 meanwhile, so that none borrows from the next.
fn shifted_runs(indices: u32, rest: u32, shifts: vec4<u32>) -> Bytes {
    let raised = look_up_runs(indices, rest, (LEAST_LEVEL + 129u) % 256u);
    let down = shifts * (2u * EACH_BYTE);
    return Bytes((raised.low - down.xxyy) ^ vec4(0x80808080u), (raised.high - down.zzww) ^ vec4(0x80808080u));
}

fn two_nibbles(byte: u32) -> vec2<u32> {
    return vec2(byte, byte >> 4u) & vec2(0xfu);
}

// As `load_short`, for a plane of bytes.
fn load_byte(plane: u32, index: u32) -> u32 {
    return weight_word(plane + index / 4u) >> (8u * (index % 4u));
}
