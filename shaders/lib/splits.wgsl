// Decoding splits the attention of the token at `position` over its context. Needs SPLITS and POSITION_TILE.

#import batch
#import window
#if TOP_BLOCKS
#import sparse
#endif

// A token's row, as its attention takes it. In sparse attention, the positions that it sees count as its whole sequence,
// and their list as its page table.
fn attending_row(token: u32) -> Row {
    var row = batch.rows[token];
#if TOP_BLOCKS
    row.position = sparse_length(row.position) - 1u;
    row.page_table = token * VISIBLE_PITCH;
#endif
    return row;
}

fn visible_length(position: u32) -> u32 {
    return position + 1u - first_visible(position);
}

// Positions in each split: whole tiles, so that a short context keeps few splits busy.
fn split_span(position: u32) -> u32 {
    return (visible_length(position) + SPLITS * POSITION_TILE - 1u) / (SPLITS * POSITION_TILE) * POSITION_TILE;
}
