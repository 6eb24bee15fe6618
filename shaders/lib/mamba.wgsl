// What the kernels of Mamba-2 agree on. Needs HEADS, HEAD_SIZE, GROUP_COUNT and STATE_SIZE.
//
// A token's projection is [x | B | C | z | dt], and its convolved row is [x | B | C | (decay, step, D, 0) of each head].
// A state's matrices are [HEADS][HEAD_SIZE][STATE_SIZE].

const INNER_WIDTH = HEADS * HEAD_SIZE;
const STATE_CHUNKS = STATE_SIZE / 4u;
