// The indexer's keys are [page][HEAD_SIZE / 4][PAGE_BLOCKS] of four floats, so that threads with neighbouring blocks read
// neighbouring bytes. A block lies in the page of its last position.

const HEAD_CHUNKS = HEAD_SIZE / 4u;

// Where a chunk of a block's key lies. `slot` is that of the block's last position: page * PAGE_TOKENS + offset.
fn key_index(slot: u32, chunk: u32) -> u32 {
    return (slot / PAGE_TOKENS * HEAD_CHUNKS + chunk) * PAGE_BLOCKS + slot % PAGE_TOKENS / BLOCK_TOKENS;
}
