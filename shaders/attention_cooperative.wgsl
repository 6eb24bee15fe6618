// Causal attention for a batch, on matrix units. Each of ROW_GROUPS groups of subgroups takes SIDE tokens of one
// head, and they walk the cache together, TILE positions a step.
//
// A group has SHARES subgroups, and each sums a share of a value. With two, each scores half of the positions. With four,
// for a WIDE head that would outgrow their registers, each also scores only half of a key. A subgroup of twice the width
// stands for two that score the same part of a key.
//
// A matrix's rows cannot be scaled in place, so the softmax does not follow the top score. Weights
// are taken against a reference, and the sums go through memory only when a score outgrows it.

#import cooperative
#import batch
#import cache
#import segment_tiles
#import sinks
#import tree
#import window

#buffer read queries: array<vec4<f32>> // [token][HEADS][HEAD_SIZE / 4]
#buffer write out: array<vec4<f32>> // [token][HEADS][VALUE_SIZE / 4]
#param score_scale: f32

const TILE = 2u * SIDE;
const TOKENS = ROW_GROUPS * SIDE;
// Neighbouring lanes that share a token's softmax.
const ROW_LANES = SHARES * SUBGROUP_WIDTH / SIDE;
// The fours in a row of a matrix.
const FOURS = SIDE / 4u;
// Pitches count vec4. The spare ones keep the rows on different banks.
const HEAD_PITCH = HEAD_SIZE / 4u + 2u;
const SCORE_PITCH = TILE / 4u + 1u;
#if WIDE
// The largest heads leave no room for these to have spares.
const WEIGHT_PITCH = TILE / 4u;
const KEY_PARTS = 2u;
#else
const WEIGHT_PITCH = TILE / 4u + 2u;
const KEY_PARTS = 1u;
#endif
const LOWEST = -3e38;
// How far a score may pass its reference. The weight must still fit an f16.
const HEADROOM = 8.0;

#if WIDTH_VARIES
// AMD's compiler has too few registers for the queries, so they stay in `heads`, from this row on.
const FIRST_QUERY = TILE;
#else
const FIRST_QUERY = 0u;
#endif

// TILE keys, and then in their place TILE values. The queries pass through it first.
var<workgroup> heads: array<HalfCell, (FIRST_QUERY + TOKENS) * HEAD_PITCH * CELLS>;
// The scores by each part of a key. Also the way by which the sums leave their matrices.
var<workgroup> scores: array<FloatCell, KEY_PARTS * TOKENS * SCORE_PITCH * CELLS>;
var<workgroup> weights: array<HalfCell, TOKENS * WEIGHT_PITCH * CELLS>;
// Whether a reference moved in this step, with sums to scale. It is this wide so that the arrays
// stay aligned for matrices, in whatever order a driver lays them out.
var<workgroup> moved: vec4<u32>;

fn store_head(at: u32, four: vec4<f16>) {
#if SIDE_16
    heads[at] = four;
#else
#unroll cell 4
    heads[4u * at + cell] = four[cell];
#end
#endif
}

fn store_weights(at: u32, four: vec4<f16>) {
#if SIDE_16
    weights[at] = four;
#else
#unroll cell 4
    weights[4u * at + cell] = four[cell];
#end
#endif
}

fn store_scores(at: u32, four: vec4<f32>) {
#if SIDE_16
    scores[at] = four;
#else
#unroll cell 4
    scores[4u * at + cell] = four[cell];
#end
#endif
}

fn four_scores(at: u32) -> vec4<f32> {
#if SIDE_16
    return scores[at];
#else
    return vec4(scores[4u * at], scores[4u * at + 1u], scores[4u * at + 2u], scores[4u * at + 3u]);
#endif
}

// Where the square of `scores` starts that belongs to one `share` of the rows from `first_row` on.
fn square_of(first_row: u32, share: u32) -> u32 {
    return (share / 2u * TOKENS + first_row) * SCORE_PITCH + share % 2u * FOURS;
}

// One thread's part of a tile's keys or values. It never holds both, which would not fit beside a large head's sums.
alias Loads = array<vec4<u32>, CACHE_LOADS>;

// `head` counts the heads of keys, and then those of values.
fn load_tile(id: u32, head: u32, tile: Tile) -> Loads {
    var loads: Loads;
#unroll load CACHE_LOADS
    let at = load * THREADS + id;
    loads[load] = fetch_cached(head_in(tile, head, at / CHUNKS % TILE), at % CHUNKS);
#end
    return loads;
}

fn store_tile(id: u32, loads: Loads) {
#unroll load CACHE_LOADS
    let at = load * THREADS + id;
#if Q8_0
    let values = widen(loads[load]);
    let halves = array(vec4<f16>(values[0]), vec4<f16>(values[1]));
#else
    let halves = array(bitcast<vec4<f16>>(loads[load].xy), bitcast<vec4<f16>>(loads[load].zw));
#endif
    if at < TILE * CHUNKS {
        let first = at / CHUNKS * HEAD_PITCH + at % CHUNKS * 2u;
        store_head(first, halves[0]);
        store_head(first + 1u, halves[1]);
    }
#end
}

@compute @workgroup_size(THREADS)
fn main(thread: Member, @builtin(workgroup_id) workgroup: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let turns = turns_of(thread);
    let id = thread.subgroup * turns * SUBGROUP_WIDTH + thread.lane;
    let head = workgroup.x;
    // The last tokens see the most, so they start first.
    let tokens = tile_rows(grid.y - 1u - workgroup.y, TOKENS);
    let first_token = tokens.x;
    let position = batch.rows[first_token].position;
    let table = batch.rows[first_token].page_table;
    let begin = first_visible(position);
    let end = position + tokens.y - first_token;
    let key_head = head / (HEADS / KV_HEADS);
    let first_row = thread.subgroup * turns / SHARES * SIDE;
    // The share of the subgroup's first turn.
    let first_share = thread.subgroup * turns % SHARES;
    let first_key_chunk = first_share / 2u * KEY_SLICES * FOURS;
    let row = id / ROW_LANES;
    let member = id % ROW_LANES;
    let visible = min(position + row + 1u, end);
    let mask = batch.rows[min(first_token + row, tokens.y - 1u)].mask;

    for (var at = id; at < TOKENS * HEAD_SIZE / 4u; at += THREADS) {
        let token = min(first_token + at / (HEAD_SIZE / 4u), tokens.y - 1u);
        let query = queries[(token * HEADS + head) * HEAD_SIZE / 4u + at % (HEAD_SIZE / 4u)];
        store_head((FIRST_QUERY + at / (HEAD_SIZE / 4u)) * HEAD_PITCH + at % (HEAD_SIZE / 4u), vec4<f16>(query * params.score_scale));
    }
    workgroupBarrier();
    let first_query = (FIRST_QUERY + first_row) * HEAD_PITCH + first_key_chunk;
#if !WIDTH_VARIES
    var own_queries: array<Left, KEY_SLICES>;
#unroll slice KEY_SLICES
    own_queries[slice] = coopLoadT<Left>(&heads[(first_query + slice * FOURS) * CELLS], HEAD_PITCH * CELLS);
#end
#endif

    var sums: array<Sums, TURNS * VALUE_SLICES>;
    var reference = LOWEST;
    var own_weight = 0.0;
    var pages = tile_at(table, begin, end - 1u);
    var loads = load_tile(id, key_head, pages);
    for (var tile = begin; tile < end; tile += TILE) {
        let next_pages = tile_at(table, tile + TILE, end - 1u);
        workgroupBarrier();
        store_tile(id, loads);
        moved.x = 0u;
        workgroupBarrier();
#if KEYS_AS_VALUES
        loads = load_tile(id, key_head, next_pages);
#else
        loads = load_tile(id, FIRST_VALUE_HEAD + key_head, pages);
#endif

        loop {
#unroll turn TURNS
            if turn == turns { break; }
#unroll part POSITION_PARTS
            let first_key = (part + (first_share + turn) % 2u) * SIDE * HEAD_PITCH + first_key_chunk;
            var products = Sums();
#unroll slice KEY_SLICES
            let block = coopLoad<Right>(&heads[(first_key + slice * FOURS) * CELLS], HEAD_PITCH * CELLS);
#if WIDTH_VARIES
            let query = coopLoadT<Left>(&heads[(first_query + slice * FOURS) * CELLS], HEAD_PITCH * CELLS);
#else
            let query = own_queries[slice];
#endif
            products = coopMultiplyAdd(query, block, products);
#end
            coopStoreT(products, &scores[(square_of(first_row, first_share + turn) + part * FOURS) * CELLS], SCORE_PITCH * CELLS);
#end
#end
            break;
        }
        workgroupBarrier();

        var own_scores: array<vec4<f32>, SCORE_STEPS>;
        var tops = vec4(LOWEST);
#unroll step SCORE_STEPS
        let chunk = member * SCORE_STEPS + step;
        let positions = tile + 4u * chunk + vec4(0u, 1u, 2u, 3u);
        own_scores[step] = four_scores(row * SCORE_PITCH + chunk);
#if WIDE
        own_scores[step] += four_scores((TOKENS + row) * SCORE_PITCH + chunk);
#endif
        own_scores[step] = select(vec4(LOWEST), own_scores[step], positions < vec4(visible));
#if WINDOW
        // A token that sees none of a tile gives it weight, and its first real score then wipes that out.
        own_scores[step] = select(vec4(LOWEST), own_scores[step], positions + WINDOW >= vec4(visible));
#endif
#if TREES
#unroll part 4
        own_scores[step][part] = select(own_scores[step][part], LOWEST, is_masked(mask, visible - 1u - positions[part]));
#end
#endif
        tops = max(tops, own_scores[step]);
#end
        var top = max(max(tops.x, tops.y), max(tops.z, tops.w));
        for (var distance = 1u; distance < ROW_LANES; distance *= 2u) {
            top = max(top, subgroupShuffleXor(top, distance));
        }
        var kept = 1.0;
        if top > reference + HEADROOM {
            kept = exp(reference - top);
            reference = top;
            moved.x = tile;
        }
        own_weight *= kept;
#unroll step SCORE_STEPS
        let rounded = vec4<f16>(exp(own_scores[step] - reference));
        store_weights(row * WEIGHT_PITCH + member * SCORE_STEPS + step, rounded);
        own_weight += dot(vec4<f32>(rounded), vec4(1.0));
#end
        pages = next_pages;
#if !KEYS_AS_VALUES
        store_tile(id, loads);
        loads = load_tile(id, key_head, pages);
#endif

        if workgroupUniformLoad(&moved).x != 0u {
#unroll slice VALUE_SLICES
            loop {
#unroll turn TURNS
                if turn == turns { break; }
                coopStoreT(sums[turn * VALUE_SLICES + slice], &scores[square_of(first_row, first_share + turn) * CELLS], SCORE_PITCH * CELLS);
#end
                break;
            }
            workgroupBarrier();
            for (var four = member; four < SHARES * FOURS; four += ROW_LANES) {
                let at = square_of(row, four / FOURS) + four % FOURS;
                store_scores(at, four_scores(at) * kept);
            }
            workgroupBarrier();
            loop {
#unroll turn TURNS
                if turn == turns { break; }
                sums[turn * VALUE_SLICES + slice] = coopLoadT<Sums>(&scores[square_of(first_row, first_share + turn) * CELLS], SCORE_PITCH * CELLS);
#end
                break;
            }
            workgroupBarrier();
#end
        }

        loop {
#unroll turn TURNS
            if turn == turns { break; }
#unroll part 2
            let own_weights = coopLoadT<Left>(&weights[(first_row * WEIGHT_PITCH + part * FOURS) * CELLS], WEIGHT_PITCH * CELLS);
            let first_value = part * SIDE * HEAD_PITCH + (first_share + turn) * VALUE_SLICES * FOURS;
#unroll slice VALUE_SLICES
            let block = coopLoadT<Right>(&heads[(first_value + slice * FOURS) * CELLS], HEAD_PITCH * CELLS);
            sums[turn * VALUE_SLICES + slice] = coopMultiplyAdd(own_weights, block, sums[turn * VALUE_SLICES + slice]);
#end
#end
#end
            break;
        }
    }

    for (var distance = 1u; distance < ROW_LANES; distance *= 2u) {
        own_weight += subgroupShuffleXor(own_weight, distance);
    }
    own_weight += sink_weight(head, reference);
    let token = first_token + row;
#unroll slice VALUE_SLICES
    workgroupBarrier();
    loop {
#unroll turn TURNS
        if turn == turns { break; }
        coopStoreT(sums[turn * VALUE_SLICES + slice], &scores[square_of(first_row, first_share + turn) * CELLS], SCORE_PITCH * CELLS);
#end
        break;
    }
    workgroupBarrier();
    for (var four = member; four < SHARES * FOURS && token < tokens.y; four += ROW_LANES) {
        let start = (token * HEADS + head) * VALUE_SIZE / 4u + (four / FOURS * VALUE_SLICES + slice) * FOURS;
        out[start + four % FOURS] = four_scores(square_of(row, four / FOURS) + four % FOURS) / own_weight;
    }
#end
}
