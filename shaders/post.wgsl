// Writes a layer's input, then its mask, into host memory, where the host watches for them.
// No word is ever EMPTY, so each tells of its own arrival: see src/gpu/exchange.rs.

#buffer read input: array<u32> // [width], f32
#if MASKED
#buffer read mask: array<u32>
#endif
#buffer write out: array<u32> // [width], then the mask in halves of 16 bits
#param width
#param words

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < params.width {
        // EMPTY is a NaN, and becomes another.
        out[id.x] = min(input[id.x], EMPTY - 1u);
    }
#if MASKED
    if id.x >= params.width && id.x < params.words {
        let part = id.x - params.width;
        out[id.x] = (mask[part / 2u] >> (16u * (part % 2u))) & 0xffffu;
    }
#endif
}
