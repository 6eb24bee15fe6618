// Decoding splits attention over the context. Needs SPLITS and POSITION_TILE.

// Positions in each split: whole tiles, so that a short context keeps few splits busy.
fn split_span(length: u32) -> u32 {
    return (length + SPLITS * POSITION_TILE - 1u) / (SPLITS * POSITION_TILE) * POSITION_TILE;
}
