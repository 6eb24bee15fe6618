// What the two kernels of the delta rule's chunked form share. Here a chunk of tokens is a *tile*, of TILE = 16.
//
// With S the state before a tile, each token has a residual r = v - decay_so_far * S k. The tile's updates and outputs
// are linear in its residuals, by coefficients that do not depend on S. So those are found for all tiles at once, and
// only a few matrix products for each tile must run in turn.
//
// A workgroup has 128 threads. Thread `id` stands for row id / 4 of a result, and for the quad id % 4 of its 16 columns.

#import delta_net

// Counts chunks. The spare one keeps the rows on different banks.
const PITCH = 33u;
// Where the queries start in `tile_heads`.
const QUERIES = TILE * PITCH;

// A tile's keys, and then its queries.
var<workgroup> tile_heads: array<vec4<f32>, 2u * QUERIES>;
// The 16 vectors that they are multiplied by, each at its `column_start`.
var<workgroup> columns: array<vec4<f32>, 16u * PITCH>;

// One thread's part of a tile's keys and queries.
alias HeadLoads = array<vec4<f32>, 8>;

fn column_start(column: u32) -> u32 {
    return (column / 4u + column % 4u * 4u) * PITCH;
}

// Where a token's convolved row has a value head's step sizes, in chunks.
fn step_sizes_at(token: u32, head: u32) -> u32 {
    return token * params.convolved_pitch / 4u + QKV_WIDTH / 4u + head;
}

// Where it has the head's coefficients: four chunks for its update, four for its output, and one that starts with the
// decay from the tile's start up to and including the token.
fn coefficients_at(token: u32, head: u32) -> u32 {
    return step_sizes_at(token, VALUE_HEADS) + head * COEFFICIENT_CHUNKS;
}

// Tokens past `last` repeat it.
fn load_heads(id: u32, head: u32, first: u32, last: u32) -> HeadLoads {
    var loads: HeadLoads;
    let start = key_head_of(head) * HEAD_CHUNKS + min(id % 32u, HEAD_CHUNKS - 1u);
#unroll step 4
    let query = min(first + 4u * step + id / 32u, last) * params.convolved_pitch / 4u + start;
    loads[step] = convolved[query + KEY_WIDTH / 4u];
    loads[4u + step] = convolved[query];
#end
    return loads;
}

fn store_heads(id: u32, loads: HeadLoads) {
#unroll step 8
    tile_heads[(4u * step + id / 32u) * PITCH + id % 32u] = loads[step];
#end
}

// The dot products of this thread's row of `tile_heads` with its quad of `columns`. It overwrites the queries.
// Every thread must call it.
//
// Each 32 threads take a quarter of the head, and each of them four rows by four columns, which halves the loads.
fn head_products(id: u32) -> vec4<f32> {
    workgroupBarrier();
    var sums: array<vec4<f32>, 4>;
#unroll step QUARTER_CHUNKS
    let chunk = id / 32u * QUARTER_CHUNKS + step;
    let at = id % 4u * PITCH + chunk;
    let quad = array(columns[at], columns[at + 4u * PITCH], columns[at + 8u * PITCH], columns[at + 12u * PITCH]);
#unroll row 4
    let own = tile_heads[(8u * row + id % 32u / 4u) * PITCH + chunk];
#unroll lane 4
    sums[row] = fma(vec4(own[lane]), vec4(quad[0][lane], quad[1][lane], quad[2][lane], quad[3][lane]), sums[row]);
#end
#end
#end
    workgroupBarrier();
#unroll row 4
    tile_heads[QUERIES + id / 32u * THREADS + 32u * row + id % 32u] = sums[row];
#end
    workgroupBarrier();
    var total = vec4(0.0);
#unroll quarter 4
    total += tile_heads[QUERIES + quarter * THREADS + id];
#end
    return total;
}
