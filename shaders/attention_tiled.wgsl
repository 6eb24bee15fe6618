// Causal attention for a batch, on any device, with a running softmax. A workgroup takes ROWS queries that share a
// key/value head: HEADS_TOGETHER heads of each of some neighbouring tokens. It walks the cache TILE positions a step.
//
// A step is two small GEMMs, in each of which ACROSS threads share four rows. For the scores each of them takes
// THREAD_KEYS positions. Queries and keys pass through workgroup memory a slice at a time, so that a head of any size
// fits. For the sums each takes THREAD_CHUNKS chunks of a value, which it reads straight from the cache.

#import batch
#import cache
#import segment_tiles
#import sinks
#import tree
#import window

#buffer read queries: array<vec4<f32>> // [token][HEADS][HEAD_SIZE / 4]
#buffer write out: array<vec4<f32>> // [token][HEADS][VALUE_SIZE / 4]
#param score_scale: f32

const TILE = ACROSS * THREAD_KEYS;
const TOKENS = ROWS / HEADS_TOGETHER;
const HEAD_FOURS = HEAD_SIZE / 4u;
const VALUE_CHUNKS = VALUE_SIZE / 8u;
// A slice of a query or a key, in fours of values and in chunks.
const SLICE_FOURS = 8u;
const SLICE_CHUNKS = SLICE_FOURS / 2u;
const SLICES = (HEAD_FOURS + SLICE_FOURS - 1u) / SLICE_FOURS;
const LOWEST = -3e38;

// In turn: a slice of each query and then of each key; each thread's top scores; and the weights, [row / 4][position].
var<workgroup> staged: array<vec4<f32>, max((ROWS + TILE) * SLICE_FOURS, ROWS / 4u * TILE)>;

// A number for each of a thread's rows.
alias PerRow = vec4<f32>;
alias Scores = array<PerRow, THREAD_KEYS>;
alias Sums = array<array<Eight, THREAD_CHUNKS>, 4>;

// The rows of a workgroup.
struct Queries {
    first_token: u32,
    last_token: u32,
    first_head: u32,
    first_position: u32,
}

// Rows past the last token repeat it.
fn token_of(own: Queries, row: u32) -> u32 {
    return min(own.first_token + row / HEADS_TOGETHER, own.last_token);
}

fn head_of(own: Queries, row: u32) -> u32 {
    return own.first_head + row % HEADS_TOGETHER;
}

// Where a four of a slice lies in `staged`. The fours are shuffled so that neighbouring threads read other banks.
fn query_place(row: u32, four: u32) -> u32 {
    return row * SLICE_FOURS + (four ^ (row / 4u % SLICE_FOURS));
}

fn key_place(offset: u32, four: u32) -> u32 {
    return (ROWS + offset) * SLICE_FOURS + (four ^ (offset % SLICE_FOURS));
}

struct Loads {
    queries: array<vec4<f32>, QUERY_LOADS>,
    keys: array<vec4<u32>, KEY_LOADS>,
}

// A last slice that passes the end of the head repeats values, which go unused.
fn load_slice(id: u32, own: Queries, tile: Tile, slice: u32) -> Loads {
    var loads: Loads;
#unroll load QUERY_LOADS
    let row = (load * THREADS + id) / SLICE_FOURS;
    let four = min(slice * SLICE_FOURS + id % SLICE_FOURS, HEAD_FOURS - 1u);
    loads.queries[load] = queries[(token_of(own, row) * HEADS + head_of(own, row)) * HEAD_FOURS + four];
#end
#unroll load KEY_LOADS
    let key = head_in(tile, own.first_head / (HEADS / KV_HEADS), (load * THREADS + id) / SLICE_CHUNKS);
    loads.keys[load] = fetch_cached(key, min(slice * SLICE_CHUNKS + id % SLICE_CHUNKS, CHUNKS - 1u));
#end
    return loads;
}

fn store_slice(id: u32, loads: Loads) {
#unroll load QUERY_LOADS
    staged[query_place((load * THREADS + id) / SLICE_FOURS, id % SLICE_FOURS)] = loads.queries[load];
#end
#unroll load KEY_LOADS
    let key = widen(loads.keys[load]);
#unroll part 2
    staged[key_place((load * THREADS + id) / SLICE_CHUNKS, id % SLICE_CHUNKS * 2u + part)] = key[part];
#end
#end
}

fn add_slice(before: Scores, first_row: u32, across: u32, slice: u32) -> Scores {
    var scores = before;
    for (var four = 0u; four < min(SLICE_FOURS, HEAD_FOURS - slice * SLICE_FOURS); four++) {
        var keys: array<vec4<f32>, THREAD_KEYS>;
#unroll key THREAD_KEYS
        keys[key] = staged[key_place(across, four) + key * ACROSS * SLICE_FOURS];
#end
        let first = query_place(first_row, four);
        let rows = mat4x4(staged[first], staged[first + SLICE_FOURS], staged[first + 2u * SLICE_FOURS], staged[first + 3u * SLICE_FOURS]);
#unroll inner 4
        let column = vec4(rows[0][inner], rows[1][inner], rows[2][inner], rows[3][inner]);
#unroll key THREAD_KEYS
        scores[key] = fma(column, vec4(keys[key][inner]), scores[key]);
#end
#end
    }
    return scores;
}

// Scales a thread's `products`, whose first is for the position `first_key`, and makes the hidden ones LOWEST.
fn visible_scores(products: Scores, own: Queries, first_row: u32, first_key: u32) -> Scores {
    var scores: Scores;
#unroll row 4
    let token = token_of(own, first_row + row);
    let position = own.first_position + token - own.first_token;
#unroll key THREAD_KEYS
    let seen = first_key + key * ACROSS;
    let is_visible = seen <= position && seen >= first_visible(position);
    scores[key][row] = select(LOWEST, products[key][row] * params.score_scale, is_visible);
#end
#if TREES
    if first_key + TILE + MAX_TREE_ROWS > position {
        let mask = batch.rows[token].mask;
#unroll key THREAD_KEYS
        if is_masked(mask, position - first_key - key * ACROSS) {
            scores[key][row] = LOWEST;
        }
#end
    }
#endif
#end
    return scores;
}

// Lays each thread's numbers in `staged`, [row / 4][thread across], for the others that have its rows.
fn share(numbers: PerRow, first_row: u32, across: u32) {
    workgroupBarrier();
    staged[first_row / 4u * ACROSS + across] = numbers;
    workgroupBarrier();
}

// A thread's chunks of the values at POSITIONS_AHEAD neighbouring positions.
alias Values = array<array<vec4<u32>, THREAD_CHUNKS>, POSITIONS_AHEAD>;

fn load_values(tile: Tile, value_head: u32, first_offset: u32, across: u32) -> Values {
    var values: Values;
#unroll next POSITIONS_AHEAD
    let value = head_in(tile, value_head, (first_offset + next) % TILE);
#unroll chunk THREAD_CHUNKS
    values[next][chunk] = fetch_cached(value, min(chunk * ACROSS + across, VALUE_CHUNKS - 1u));
#end
#end
    return values;
}

// `first_values` are those of the tile's start.
fn add_values(before: Sums, first_values: Values, tile: Tile, value_head: u32, first_row: u32, across: u32) -> Sums {
    var sums = before;
    var next_values = first_values;
    for (var offset = 0u; offset < min(TILE, tile.last + 1u - tile.start); offset += POSITIONS_AHEAD) {
        let values = next_values;
        next_values = load_values(tile, value_head, offset + POSITIONS_AHEAD, across);
#unroll next POSITIONS_AHEAD
        let weights = staged[first_row / 4u * TILE + offset + next];
#unroll chunk THREAD_CHUNKS
        let value = widen(values[next][chunk]);
#unroll row 4
#unroll part 2
        sums[row][chunk][part] = fma(value[part], vec4(weights[row]), sums[row][chunk][part]);
#end
#end
#end
#end
    }
    return sums;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) id: u32,
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    // The last tokens see the most, so they start first.
    let tokens = tile_rows(grid.y - 1u - workgroup.y, TOKENS);
    let own = Queries(tokens.x, tokens.y - 1u, workgroup.x * HEADS_TOGETHER, batch.rows[tokens.x].position);
    let table = batch.rows[tokens.x].page_table;
    let last = own.first_position + own.last_token - own.first_token;
    let value_head = FIRST_VALUE_HEAD + own.first_head / (HEADS / KV_HEADS);
    let first_row = id / ACROSS * 4u;
    let across = id % ACROSS;
    // A thread whose rows all lie past the last token only helps to load.
    let has_rows = own.first_token + first_row / HEADS_TOGETHER <= own.last_token;

    var sums = Sums();
    var tops = PerRow(LOWEST);
    var own_weights = PerRow();
    var tile = tile_at(table, first_visible(own.first_position), last);
    var loads = load_slice(id, own, tile, 0u);
    for (var start = first_visible(own.first_position); start <= last; start += TILE) {
        let next_tile = tile_at(table, start + TILE, last);
        var scores = Scores();
        for (var slice = 0u; slice < SLICES; slice++) {
            workgroupBarrier();
            store_slice(id, loads);
            workgroupBarrier();
            var loaded_tile = tile;
            if slice + 1u == SLICES {
                loaded_tile = next_tile;
            }
            loads = load_slice(id, own, loaded_tile, (slice + 1u) % SLICES);
            if has_rows {
                scores = add_slice(scores, first_row, across, slice);
            }
        }
        // Loaded here, to arrive during the softmax.
        let first_values = load_values(tile, value_head, 0u, across);
        scores = visible_scores(scores, own, first_row, start + across);

        var new_tops = tops;
#unroll key THREAD_KEYS
        new_tops = max(new_tops, scores[key]);
#end
        share(new_tops, first_row, across);
        for (var other = 0u; other < ACROSS; other++) {
            new_tops = max(new_tops, staged[first_row / 4u * ACROSS + other]);
        }
        workgroupBarrier();

        let kept = exp(tops - new_tops);
        own_weights *= kept;
#unroll key THREAD_KEYS
        let weights = select(exp(scores[key] - new_tops), vec4(0.0), scores[key] == vec4(LOWEST));
        own_weights += weights;
        staged[first_row / 4u * TILE + key * ACROSS + across] = weights;
#end
#unroll row 4
#unroll chunk THREAD_CHUNKS
        sums[row][chunk] *= kept[row];
#end
#end
        tops = new_tops;
        workgroupBarrier();
        if has_rows {
            sums = add_values(sums, first_values, tile, value_head, first_row, across);
        }
        tile = next_tile;
    }

    share(own_weights, first_row, across);
    var weight_sums = PerRow();
    for (var other = 0u; other < ACROSS; other++) {
        weight_sums += staged[first_row / 4u * ACROSS + other];
    }
#unroll row 4
    let token = own.first_token + (first_row + row) / HEADS_TOGETHER;
    let head = head_of(own, first_row + row);
    let weight = weight_sums[row] + sink_weight(head, tops[row]);
#unroll chunk THREAD_CHUNKS
    if token <= own.last_token && chunk * ACROSS + across < VALUE_CHUNKS {
        let first = 2u * ((token * HEADS + head) * VALUE_CHUNKS + chunk * ACROSS + across);
        out[first] = sums[row][chunk][0] / weight;
        out[first + 1u] = sums[row][chunk][1] / weight;
    }
#end
#end
}
