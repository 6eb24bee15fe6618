// GEMM on matrix units: row dot products, or with BY_NEURON scaled row sums, for many tokens.
// Eight subgroups take TILE outputs × TILE tokens, INNER values a step, and each holds COLUMNS × 2 matrices.
// The next step's loads are in flight while this one is decoded and multiplied.
//
// A narrow tile lets few tokens fill the GPU. It has too few matrices for eight subgroups, so INNER_PARTS of them
// share out the inner values of the same matrices, and add up at the end.

#import cooperative
#import tile_tokens
#import tile_weights
#import weight_halves

#buffer read input: array<vec4<u32>> // [token][input_pitch / 8], f16
#buffer read input_scales: array<f32> // [token]

const OUTPUT_PARTS = TILE / (COLUMNS * SIDE);
const PART_THREADS = INNER_PARTS * SUBGROUP_WIDTH;
// A second turn takes the next inner values of the same matrices where they are shared, and else the next matrices.
const TURN_SLICES = select(0u, INNER_SLICES, INNER_PARTS > 1u);
const TURN_OUTPUTS = select(COLUMNS * SIDE, 0u, INNER_PARTS > 1u);
const MATRIX_PAIRS = SIDE * SIDE / 2u;
// Pitches count fours of f16. Eight spare halves a row keep the rows on different banks.
const INPUT_PITCH = INNER / 4u + 2u;
// Loads of eight values that a token's part of a step takes.
const TOKEN_LOADS = INNER / 8u;
#if BY_NEURON
const WEIGHT_ROWS = INNER;
const WEIGHT_GROUPS = TILE / 32u;
const RUN = WEIGHT_GROUPS;
#else
const WEIGHT_ROWS = TILE;
const WEIGHT_GROUPS = INNER / 32u;
const RUN = 2u;
#endif
const WEIGHT_PITCH = 8u * WEIGHT_GROUPS + 2u;

#if SIDE_16
alias ResultCell = vec2<f32>;
// The cells that hold a pair of results.
const PAIR_CELLS = 1u;
#else
alias ResultCell = f32;
const PAIR_CELLS = 2u;
#endif

var<workgroup> weight_tile: array<HalfCell, WEIGHT_ROWS * WEIGHT_PITCH * CELLS>;
var<workgroup> input_tile: array<HalfCell, TILE * INPUT_PITCH * CELLS>;
// One matrix of each subgroup, [token][output], on its way to `epilogue`.
var<workgroup> results: array<ResultCell, SUBGROUPS * MATRIX_PAIRS * PAIR_CELLS>;

fn result_pair(at: u32) -> vec2<f32> {
#if SIDE_16
    return results[at];
#else
    return vec2(results[2u * at], results[2u * at + 1u]);
#endif
}

fn store_weights(at: u32, four: vec4<f16>) {
#if SIDE_16
    weight_tile[at] = four;
#else
#unroll cell 4
    weight_tile[4u * at + cell] = four[cell];
#end
#endif
}

fn store_inputs(at: u32, four: vec4<f16>) {
#if SIDE_16
    input_tile[at] = four;
#else
#unroll cell 4
    input_tile[4u * at + cell] = four[cell];
#end
#endif
}

struct Loads {
    weights: array<Raw, WEIGHT_LOADS>,
    inputs: array<vec4<u32>, INPUT_LOADS>,
}

// The row and the group of the tile's weight load `at`. Neighbouring threads take a RUN of groups from each row.
fn weight_place(at: u32) -> vec2<u32> {
    return vec2(at / RUN % WEIGHT_ROWS, at / (RUN * WEIGHT_ROWS) * RUN + at % RUN);
}

fn load_step(id: u32, first: vec2<u32>, step: u32) -> Loads {
    var loads: Loads;
#unroll load WEIGHT_LOADS
    let place = weight_place(load * THREADS + id);
#if BY_NEURON
    loads.weights[load] = fetch_tile(INNER * step + place.x, first.x / 32u + place.y);
#else
    loads.weights[load] = fetch_tile(first.x + place.x, WEIGHT_GROUPS * step + place.y);
#endif
#end
#unroll load INPUT_LOADS
    let at = load * THREADS + id;
    let token = input_row(min(first.y + at / TOKEN_LOADS, token_count() - 1u));
    let first_chunk = token * (params.input_pitch / 8u);
#if PASSES_END
    loads.inputs[load] = input[first_chunk + min(TOKEN_LOADS * step + at % TOKEN_LOADS, params.input_pitch / 8u - 1u)];
#else
    loads.inputs[load] = input[first_chunk + at % TOKEN_LOADS + TOKEN_LOADS * step];
#endif
#end
    return loads;
}

fn store_step(id: u32, loads: Loads, step: u32) {
#unroll load INPUT_LOADS
    let at = load * THREADS + id;
    let first = at / TOKEN_LOADS * INPUT_PITCH + at % TOKEN_LOADS * 2u;
    var words = loads.inputs[load];
#if PASSES_END
    // The last step may pass the end of the inputs.
    words = select(vec4(0u), words, TOKEN_LOADS * step + at % TOKEN_LOADS < params.input_pitch / 8u);
#endif
    store_inputs(first, bitcast<vec4<f16>>(words.xy));
    store_inputs(first + 1u, bitcast<vec4<f16>>(words.zw));
#end
#unroll load WEIGHT_LOADS
    let at = load * THREADS + id;
    let place = weight_place(at);
    let values = weight_halves(loads.weights[load]);
    if (load + 1u) * THREADS <= WEIGHT_ROWS * WEIGHT_GROUPS || at < WEIGHT_ROWS * WEIGHT_GROUPS {
#unroll chunk 8
        store_weights(place.x * WEIGHT_PITCH + place.y * 8u + chunk, values[chunk]);
#end
    }
#end
}

// The corner within the tile of the matrices that one `part` of the subgroups holds.
fn corner_of(part: u32) -> vec2<u32> {
    return vec2(part % OUTPUT_PARTS * COLUMNS, part / OUTPUT_PARTS * 2u) * SIDE;
}

// The (pair of outputs, token) of the pair `at` in one of the matrices whose corner is at `start`.
fn pair_place(start: vec2<u32>, row: u32, column: u32, at: u32) -> vec2<u32> {
    return vec2((start.x + column * SIDE) / 2u + at % (SIDE / 2u), start.y + row * SIDE + at / (SIDE / 2u));
}

// A pair of `results`, summed over the subgroups of one `part`.
fn summed_pair(part: u32, at: u32) -> vec2<f32> {
    var total = vec2(0.0);
#unroll other INNER_PARTS
    total += result_pair((part * INNER_PARTS + other) * MATRIX_PAIRS + at);
#end
    return total;
}

// `first` is the corner of the workgroup's tile, as (output, token).
fn multiply_tile(thread: Member, first: vec2<u32>) {
    let turns = turns_of(thread);
    // Which of the eight the subgroup stands for in its first turn.
    let role = thread.subgroup * turns;
    let id = role * SUBGROUP_WIDTH + thread.lane;
    let part = role / INNER_PARTS;
    let corner = corner_of(part);
    let first_slice = role % INNER_PARTS * INNER_SLICES;
    let steps = (params.input_pitch + INNER - 1u) / INNER;
#if HOLDS_CODEBOOK
    hold_codebook(id);
#endif

    var sums: array<Sums, TURNS * MATRICES>;
    var loads = load_step(id, first, 0u);
    for (var step = 0u; step < steps; step++) {
        let own_loads = loads;
        loads = load_step(id, first, min(step + 1u, steps - 1u));
        store_step(id, own_loads, step);
        workgroupBarrier();
#if WIDTH_VARIES
        loop {
#endif
#unroll turn TURNS
#if WIDTH_VARIES
        if turn == turns { break; }
#endif
#unroll own_slice INNER_SLICES
        let slice = first_slice + (turn * TURN_SLICES + own_slice);
        let inputs = array(
            coopLoadT<Left>(&input_tile[(corner.y * INPUT_PITCH + slice * SIDE / 4u) * CELLS], INPUT_PITCH * CELLS),
            coopLoadT<Left>(&input_tile[((corner.y + SIDE) * INPUT_PITCH + slice * SIDE / 4u) * CELLS], INPUT_PITCH * CELLS),
        );
#unroll column COLUMNS
        let output = corner.x + (turn * TURN_OUTPUTS + column * SIDE);
#if BY_NEURON
        let block = coopLoadT<Right>(&weight_tile[(slice * SIDE * WEIGHT_PITCH + output / 4u) * CELLS], WEIGHT_PITCH * CELLS);
#else
        let block = coopLoad<Right>(&weight_tile[(output * WEIGHT_PITCH + slice * SIDE / 4u) * CELLS], WEIGHT_PITCH * CELLS);
#endif
        const at = turn * MATRICES + column;
        sums[at] = coopMultiplyAdd(inputs[0], block, sums[at]);
        sums[COLUMNS + at] = coopMultiplyAdd(inputs[1], block, sums[COLUMNS + at]);
#end
#end
#end
#if WIDTH_VARIES
        break;
        }
#endif
        workgroupBarrier();
    }

    // The part whose results this thread hands to the epilogue.
#if WIDTH_VARIES
    let finished = id / PART_THREADS;
#else
    let finished = part;
#endif
    let start = first + corner_of(finished);
    let member = id % PART_THREADS;
#unroll row 2
    // What the epilogues of a row of matrices read is loaded at once, so that they wait for memory only once.
    var rows: array<u32, PAIR_STEPS>;
    var scales: array<f32, PAIR_STEPS>;
    var operands: array<vec2<f32>, PAIR_STEPS * COLUMNS>;
#unroll step PAIR_STEPS
    let place = pair_place(start, row, 0u, step * PART_THREADS + member);
    rows[step] = output_row(min(place.y, token_count() - 1u));
    scales[step] = input_scales[input_row(min(place.y, token_count() - 1u))];
#if HAS_OPERAND
#unroll column COLUMNS
    operands[step * COLUMNS + column] = operand_of(rows[step], min(place.x + column * SIDE / 2u, output_pairs() - 1u));
#end
#endif
#end
#unroll column COLUMNS
    const index = row * COLUMNS + column;
    coopStoreT(sums[index], &results[role * MATRIX_PAIRS * PAIR_CELLS], SIDE / 2u * PAIR_CELLS);
#if WIDTH_VARIES
    loop {
        if turns == 1u { break; }
        coopStoreT(sums[MATRICES + index], &results[(role + 1u) * MATRIX_PAIRS * PAIR_CELLS], SIDE / 2u * PAIR_CELLS);
        break;
    }
#endif
    workgroupBarrier();
#unroll step PAIR_STEPS
    let at = step * PART_THREADS + member;
    let place = pair_place(start, row, column, at);
    let product = summed_pair(finished, at % MATRIX_PAIRS) * scales[step];
    if at < MATRIX_PAIRS && place.y < token_count() && place.x < output_pairs() {
#if HAS_OPERAND
        epilogue_with(rows[step], place.x, product, operands[step * COLUMNS + column]);
#else
        epilogue(rows[step], place.x, product);
#endif
    }
#end
    workgroupBarrier();
#end
#end
}

@compute @workgroup_size(THREADS)
fn main(thread: Member, @builtin(workgroup_id) workgroup: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
#if ROUTED
    take_tokens(workgroup.z);
    for (var token = TILE * workgroup.y; token < uniform_token_count(workgroup.z); token += TILE * grid.y) {
        multiply_tile(thread, vec2(TILE * workgroup.x, token));
    }
#else
    // Neighbouring workgroups take the same weights for other tokens, so that the weights come from the cache.
    let index = workgroup.y * grid.x + workgroup.x;
    multiply_tile(thread, TILE * vec2(index / grid.y, index % grid.y));
#endif
}
