// Quantises the batch's keys and values into a Q8_0 cache (see lib/cache.wgsl).
// A thread takes two groups of 32, whose scales share a word.

#import batch
#import halves
#import pages

#buffer read fresh: array<vec2<u32>> // [token][CACHED_HEADS][HEAD_SIZE / 4], f16
#buffer write cache: array<u32>
#param pool

const WORDS = HEAD_SIZE / 4u;
const GROUP_PAIRS = (HEAD_SIZE + 63u) / 64u;

fn four(at: u32) -> vec4<f32> {
    return vec4(unpack2x16float(fresh[at].x), unpack2x16float(fresh[at].y));
}

// Writes a group's bytes, and returns its scale as an f16.
fn quantise(source: u32, out: u32, group: u32) -> u32 {
    let end = min(8u * group + 8u, WORDS);
    // On the bits, which rise with the size and so keep a NaN.
    var sizes = vec4(0u);
    for (var word = 8u * group; word < end; word++) {
        sizes = max(sizes, bitcast<vec4<u32>>(abs(four(source + word))));
    }
    let largest = bitcast<f32>(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    for (var word = 8u * group; word < end; word++) {
        cache[out + word] = pack4x8snorm(four(source + word) / max(largest, 1e-30));
    }
    return pack_scale(largest / 127.0);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let head = id.x / GROUP_PAIRS;
    let pair = id.x % GROUP_PAIRS;
    if head < CACHED_HEADS {
        let source = (id.y * CACHED_HEADS + head) * WORDS;
        let slot = batch.rows[id.y].slots[params.pool];
        let out = cache_index(slot / PAGE_TOKENS, head, slot) * (HEAD_BYTES / 4u);
        cache[out + WORDS + pair] = quantise(source, out, 2u * pair) | (quantise(source, out, 2u * pair + 1u) << 16u);
    }
}
