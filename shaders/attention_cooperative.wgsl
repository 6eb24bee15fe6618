// Causal attention for a batch, on matrix units. Each of four subgroups takes SIDE tokens of one
// head, and they walk the cache together, TILE positions a step.
//
// A matrix's rows cannot be scaled in place, so the softmax does not follow the top score. Weights
// are taken against a reference, and the sums go through memory only when a score outgrows it.

#import cooperative
#import batch
#import cache
#import segment_tiles
#import tree
#import window

#buffer read queries: array<vec4<f32>> // [token][HEADS][HEAD_SIZE / 4]
#buffer write out: array<vec4<f32>> // [token][HEADS][HEAD_SIZE / 4]

const TILE = 2u * SIDE;
const TOKENS = 4u * SIDE;
// Lanes that share a token's scores.
const ROW_LANES = SUBGROUP_WIDTH / SIDE;
// Pitches count vec4. The spare ones keep the rows on different banks.
const HEAD_PITCH = HEAD_SIZE / 4u + 2u;
const SCORE_PITCH = TILE / 4u + 1u;
const WEIGHT_PITCH = TILE / 4u + 2u;
const LOWEST = -3e38;
// How far a score may pass its reference. The weight must still fit an f16.
const HEADROOM = 8.0;

// TILE keys, then TILE values. At first, the queries.
var<workgroup> heads: array<vec4<f16>, TOKENS * HEAD_PITCH>;
// Also the way by which the sums leave their matrices.
var<workgroup> scores: array<vec4<f32>, TOKENS * SCORE_PITCH>;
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

fn store_tile(id: u32, first_row: u32, loads: Loads) {
#unroll load CACHE_LOADS
    let at = load * THREADS + id;
#if Q8_0
    let values = widen(loads[load]);
    let halves = array(vec4<f16>(values[0]), vec4<f16>(values[1]));
#else
    let halves = array(bitcast<vec4<f16>>(loads[load].xy), bitcast<vec4<f16>>(loads[load].zw));
#endif
    if at < TILE * CHUNKS {
        let first = (first_row + at / CHUNKS) * HEAD_PITCH + at % CHUNKS * 2u;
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
    let first_row = subgroup * SIDE;
    let row = first_row + lane / ROW_LANES;
    let member = lane % ROW_LANES;
    let visible = min(position + row + 1u, end);
    let mask = batch.rows[min(first_token + row, tokens.y - 1u)].mask;

    for (var at = id; at < TOKENS * HEAD_SIZE / 4u; at += THREADS) {
        let token = min(first_token + at / (HEAD_SIZE / 4u), tokens.y - 1u);
        let query = queries[(token * HEADS + head) * HEAD_SIZE / 4u + at % (HEAD_SIZE / 4u)];
        heads[at / (HEAD_SIZE / 4u) * HEAD_PITCH + at % (HEAD_SIZE / 4u)] = vec4<f16>(query * inverseSqrt(f32(HEAD_SIZE)));
    }
    workgroupBarrier();
    var own_queries: array<Left, HEAD_SLICES>;
#unroll slice HEAD_SLICES
    own_queries[slice] = coopLoadT<Left>(&heads[first_row * HEAD_PITCH + slice * SIDE / 4u], HEAD_PITCH);
#end

    var sums: array<Sums, HEAD_SLICES>;
    var reference = LOWEST;
    var own_weight = 0.0;
    var pages = tile_at(table, begin, end - 1u);
    var loads = load_tile(id, key_head, pages);
    for (var tile = begin; tile < end; tile += TILE) {
        let next_pages = tile_at(table, tile + TILE, end - 1u);
        workgroupBarrier();
        store_tile(id, 0u, loads);
        moved.x = 0u;
        workgroupBarrier();
        loads = load_tile(id, KV_HEADS + key_head, pages);

#unroll part 2
        var products = Sums();
#unroll slice HEAD_SLICES
        let block = coopLoad<Right>(&heads[part * SIDE * HEAD_PITCH + slice * SIDE / 4u], HEAD_PITCH);
        products = coopMultiplyAdd(own_queries[slice], block, products);
#end
        coopStoreT(products, &scores[first_row * SCORE_PITCH + part * SIDE / 4u], SCORE_PITCH);
#end
        workgroupBarrier();

        var own_scores: array<vec4<f32>, SCORE_STEPS>;
        var tops = vec4(LOWEST);
#unroll step SCORE_STEPS
        let chunk = member * SCORE_STEPS + step;
        let positions = tile + 4u * chunk + vec4(0u, 1u, 2u, 3u);
        own_scores[step] = select(vec4(LOWEST), scores[row * SCORE_PITCH + chunk], positions < vec4(visible));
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
        weights[row * WEIGHT_PITCH + member * SCORE_STEPS + step] = rounded;
        own_weight += dot(vec4<f32>(rounded), vec4(1.0));
#end
        store_tile(id, TILE, loads);
        pages = next_pages;
        loads = load_tile(id, key_head, pages);

        if workgroupUniformLoad(&moved).x != 0u {
#unroll slice HEAD_SLICES
            coopStoreT(sums[slice], &scores[first_row * SCORE_PITCH], SCORE_PITCH);
            workgroupBarrier();
            for (var chunk = member; chunk < SIDE / 4u; chunk += ROW_LANES) {
                scores[row * SCORE_PITCH + chunk] *= kept;
            }
            workgroupBarrier();
            sums[slice] = coopLoadT<Sums>(&scores[first_row * SCORE_PITCH], SCORE_PITCH);
            workgroupBarrier();
#end
        }

#unroll part 2
        let own_weights = coopLoadT<Left>(&weights[first_row * WEIGHT_PITCH + part * SIDE / 4u], WEIGHT_PITCH);
#unroll slice HEAD_SLICES
        let block = coopLoadT<Right>(&heads[(TILE + part * SIDE) * HEAD_PITCH + slice * SIDE / 4u], HEAD_PITCH);
        sums[slice] = coopMultiplyAdd(own_weights, block, sums[slice]);
#end
#end
    }

    for (var distance = 1u; distance < ROW_LANES; distance *= 2u) {
        own_weight += subgroupShuffleXor(own_weight, distance);
    }
    let token = first_token + row;
#unroll slice HEAD_SLICES
    workgroupBarrier();
    coopStoreT(sums[slice], &scores[first_row * SCORE_PITCH], SCORE_PITCH);
    workgroupBarrier();
    for (var chunk = member; chunk < SIDE / 4u && token < tokens.y; chunk += ROW_LANES) {
        out[((token * HEADS + head) * HEAD_SIZE + slice * SIDE) / 4u + chunk] = scores[row * SCORE_PITCH + chunk] / own_weight;
    }
#end
}
