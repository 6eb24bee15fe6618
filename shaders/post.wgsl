// Writes each token's input, or with MASKED its mask, into host memory, where the host watches for it.
// No word is ever EMPTY, so each tells of its own arrival: see src/gpu/exchange.rs.

#if MASKED
#buffer read mask: array<u32> // [token][words / 2]
#else
#buffer read input: array<u32> // [token][input_pitch], f32
#param input_pitch
#endif
#buffer write out: array<u32> // [token][out_pitch]: the input, then the mask in halves of 16 bits
#param out_pitch
#param first_word
#param words

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = id.y * params.out_pitch + params.first_word + id.x;
    if id.x < params.words {
#if MASKED
        out[at] = (mask[(id.y * params.words + id.x) / 2u] >> (16u * (id.x % 2u))) & 0xffffu;
#else
        // As a float EMPTY is a NaN, so an input with those bits is posted as another NaN.
        out[at] = min(input[id.y * params.input_pitch + id.x], EMPTY - 1u);
#endif
    }
}
