// Decoding splits attention over the context. Needs SPLITS and POSITION_TILE.

#import batch
#import window

fn visible_length() -> u32 {
    return batch.position + 1u - first_visible(batch.position);
}

// Positions in each split: whole tiles, so that a short context keeps few splits busy.
fn split_span() -> u32 {
    return (visible_length() + SPLITS * POSITION_TILE - 1u) / (SPLITS * POSITION_TILE) * POSITION_TILE;
}
