// What the kernels of sparse attention agree on. Needs BLOCK_TOKENS, TOP_BLOCKS and VISIBLE_PITCH.
//
// Each token has a list of VISIBLE_PITCH entries. It holds the slot in the cache, page * PAGE_TOKENS + offset, of each
// position that the token sees, in rising order of position.

// The blocks that end at or before `position`.
fn whole_blocks(position: u32) -> u32 {
    return (position + 1u) / BLOCK_TOKENS;
}

// How many positions the token at `position` sees.
fn sparse_length(position: u32) -> u32 {
    return min(whole_blocks(position), TOP_BLOCKS) * BLOCK_TOKENS + (position + 1u) % BLOCK_TOKENS;
}
