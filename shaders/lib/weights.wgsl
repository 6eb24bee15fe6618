// Packed weight rows (see src/format/block/mod.rs). Addresses count 16-byte chunks.
//
// A format provides `fetch`, which only loads one group of 32 weights, and `floats`, which decodes
// it. They are apart so that a kernel can work while the loads are in flight. A kernel that
// HOLDS_CODEBOOK calls `hold_codebook` first.

#import halves

#if FILLS
#buffer write weights: array<vec4<u32>>
#else
#buffer read weights: array<vec4<u32>>
#endif

#if COMMON
// Neurons that several tokens want, copied to VRAM. Their addresses lie past those of any binding.
#buffer read common_neurons: array<vec4<u32>>
#endif

fn stored_chunk(at: u32) -> vec4<u32> {
#if COMMON
    if at >= COMMON_START {
        return common_neurons[at - COMMON_START];
    }
#endif
    return weights[at];
}

#if HELD_CHUNKS
// The kernel brings rows here itself, and addresses count from here.
var<workgroup> held: array<vec4<u32>, HELD_CHUNKS>;

fn weight_chunk(at: u32) -> vec4<u32> {
    return held[at];
}

fn weight_word(at: u32) -> u32 {
    return held[at / 4u][at % 4u];
}
#else
fn weight_chunk(at: u32) -> vec4<u32> {
    return stored_chunk(at);
}

#if FILLS
// A buffer that is written may be bound only once, so words are read from `weights` too.
fn weight_word(at: u32) -> u32 {
    return weights[at / 4u][at % 4u];
}
#else
// The bytes of `weights` as words, for the narrow planes.
#buffer read weight_words: array<u32>

fn weight_word(at: u32) -> u32 {
#if COMMON
    if at >= 4u * COMMON_START {
        return common_neurons[at / 4u - COMMON_START][at % 4u];
    }
#endif
    return weight_words[at];
}
#endif
#endif

alias Floats = array<vec4<f32>, 8>;

// The word that holds 16-bit entry `index` of the plane that starts at word `plane`, entry lowest.
fn load_short(plane: u32, index: u32) -> u32 {
    return weight_word(plane + index / 2u) >> (16u * (index & 1u));
}

#import format/$FORMAT
