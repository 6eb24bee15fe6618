// Causal attention for a batch, on matrix units. Each of ROW_GROUPS subgroups takes SIDE tokens of one
// head, and they walk the cache together, TILE positions a step.
//
// A WIDE head would outgrow one subgroup's registers, so four share those tokens. For the scores each takes half of the
// positions and half of a key, and for the sums a quarter of a value.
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
// Lanes that share a token's scores.
const ROW_LANES = SUBGROUP_WIDTH / SIDE;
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

// TILE keys, and then in their place TILE values. At first, the queries.
var<workgroup> heads: array<vec4<f16>, TOKENS * HEAD_PITCH>;
// The scores by each part of a key. Also the way by which the sums leave their matrices.
var<workgroup> scores: array<vec4<f32>, KEY_PARTS * TOKENS * SCORE_PITCH>;
var<workgroup> weights: array<vec4<f16>, TOKENS * WEIGHT_PITCH>;
// Whether a reference moved in this step, with sums to scale. It is this wide so that the arrays
// stay aligned for matrices, in whatever order a driver lays them out.
var<workgroup> moved: vec4<u32>;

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
        heads[first] = halves[0];
        heads[first + 1u] = halves[1];
    }
#end
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let id = subgroup * SUBGROUP_WIDTH + lane;
    let head = workgroup.x;
    // The last tokens see the most, so they start first.
    let tokens = tile_rows(grid.y - 1u - workgroup.y, TOKENS);
    let first_token = tokens.x;
    let position = batch.rows[first_token].position;
    let table = batch.rows[first_token].page_table;
    let begin = first_visible(position);
    let end = position + tokens.y - first_token;
    let key_head = head / (HEADS / KV_HEADS);
#if WIDE
    let share = subgroup / ROW_GROUPS;
    let first_row = subgroup % ROW_GROUPS * SIDE;
#else
    const share = 0u;
    let first_row = subgroup * SIDE;
#endif
    let first_key_chunk = share / 2u * KEY_SLICES * SIDE / 4u;
    let first_value_chunk = share * VALUE_SLICES * SIDE / 4u;
    // The subgroup's own square of `scores`, and this lane's row in it.
    let square = (share / 2u * TOKENS + first_row) * SCORE_PITCH + share % 2u * SIDE / 4u;
    let in_square = square + lane / ROW_LANES * SCORE_PITCH;
    let row = first_row + lane / ROW_LANES;
    let member = lane % ROW_LANES;
    let visible = min(position + row + 1u, end);
    let mask = batch.rows[min(first_token + row, tokens.y - 1u)].mask;

    for (var at = id; at < TOKENS * HEAD_SIZE / 4u; at += THREADS) {
        let token = min(first_token + at / (HEAD_SIZE / 4u), tokens.y - 1u);
        let query = queries[(token * HEADS + head) * HEAD_SIZE / 4u + at % (HEAD_SIZE / 4u)];
        heads[at / (HEAD_SIZE / 4u) * HEAD_PITCH + at % (HEAD_SIZE / 4u)] = vec4<f16>(query * params.score_scale);
    }
    workgroupBarrier();
    var own_queries: array<Left, KEY_SLICES>;
#unroll slice KEY_SLICES
    own_queries[slice] = coopLoadT<Left>(&heads[first_row * HEAD_PITCH + first_key_chunk + slice * SIDE / 4u], HEAD_PITCH);
#end

    var sums: array<Sums, VALUE_SLICES>;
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

#unroll part POSITION_PARTS
        var products = Sums();
#unroll slice KEY_SLICES
        let block = coopLoad<Right>(&heads[(part + share % 2u) * SIDE * HEAD_PITCH + first_key_chunk + slice * SIDE / 4u], HEAD_PITCH);
        products = coopMultiplyAdd(own_queries[slice], block, products);
#end
        coopStoreT(products, &scores[square + part * SIDE / 4u], SCORE_PITCH);
#end
        workgroupBarrier();

        var own_scores: array<vec4<f32>, SCORE_STEPS>;
        var tops = vec4(LOWEST);
#unroll step SCORE_STEPS
        let chunk = member * SCORE_STEPS + step;
        let positions = tile + 4u * chunk + vec4(0u, 1u, 2u, 3u);
        own_scores[step] = scores[row * SCORE_PITCH + chunk];
#if WIDE
        own_scores[step] += scores[(TOKENS + row) * SCORE_PITCH + chunk];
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
        if share == 0u {
            weights[row * WEIGHT_PITCH + member * SCORE_STEPS + step] = rounded;
        }
        own_weight += dot(vec4<f32>(rounded), vec4(1.0));
#end
        pages = next_pages;
#if !KEYS_AS_VALUES
        store_tile(id, loads);
        loads = load_tile(id, key_head, pages);
#endif

        if workgroupUniformLoad(&moved).x != 0u {
#unroll slice VALUE_SLICES
            coopStoreT(sums[slice], &scores[square], SCORE_PITCH);
            workgroupBarrier();
            for (var chunk = member; chunk < SIDE / 4u; chunk += ROW_LANES) {
                scores[in_square + chunk] *= kept;
            }
            workgroupBarrier();
            sums[slice] = coopLoadT<Sums>(&scores[square], SCORE_PITCH);
            workgroupBarrier();
#end
        }

#unroll part 2
        let own_weights = coopLoadT<Left>(&weights[first_row * WEIGHT_PITCH + part * SIDE / 4u], WEIGHT_PITCH);
#unroll slice VALUE_SLICES
        let block = coopLoadT<Right>(&heads[part * SIDE * HEAD_PITCH + first_value_chunk + slice * SIDE / 4u], HEAD_PITCH);
        sums[slice] = coopMultiplyAdd(own_weights, block, sums[slice]);
#end
#end
    }

    for (var distance = 1u; distance < ROW_LANES; distance *= 2u) {
        own_weight += subgroupShuffleXor(own_weight, distance);
    }
    own_weight += sink_weight(head, reference);
    let token = first_token + row;
#unroll slice VALUE_SLICES
    workgroupBarrier();
    coopStoreT(sums[slice], &scores[square], SCORE_PITCH);
    workgroupBarrier();
    for (var chunk = member; chunk < SIDE / 4u && token < tokens.y; chunk += ROW_LANES) {
        let start = ((token * HEADS + head) * VALUE_SIZE + slice * SIDE) / 4u + first_value_chunk;
        out[start + chunk] = scores[in_square + chunk] / own_weight;
    }
#end
}
