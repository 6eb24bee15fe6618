// A sequence's state in a recurrent layer. It has MATRIX_FLOATS of matrices, and then [position % HISTORY][CHANNELS] of the
// earlier inputs of its convolution, which has TAPS.

const HISTORY = TAPS - 1u;

// Where a state starts, in chunks of four floats.
fn state_start(page: u32) -> u32 {
    return page * ((MATRIX_FLOATS + HISTORY * CHANNELS) / 4u);
}

// Where a state keeps the projection of the token at `position`, in chunks.
fn history_start(page: u32, position: u32) -> u32 {
    return state_start(page) + (MATRIX_FLOATS + position % HISTORY * CHANNELS) / 4u;
}
