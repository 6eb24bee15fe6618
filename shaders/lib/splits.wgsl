// Decoding splits the attention of the token at `position` over its context. Needs SPLITS and POSITION_TILE.

#import window

fn visible_length(position: u32) -> u32 {
    return position + 1u - first_visible(position);
}

// Positions in each split: whole tiles, so that a short context keeps few splits busy.
fn split_span(position: u32) -> u32 {
    return (visible_length(position) + SPLITS * POSITION_TILE - 1u) / (SPLITS * POSITION_TILE) * POSITION_TILE;
}
