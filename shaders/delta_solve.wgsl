// Finds the coefficients of the delta rule's chunked form, with a workgroup for one value head of one tile.
//
// A token's update is its beta times its residual, less what the tile's earlier updates give back for its key. That is
// a triangular system, and solving it for each residual alone gives a column of the coefficients.

#import delta_tiles
#import segment_tiles

#buffer write convolved: array<vec4<f32>> // [token][convolved_pitch / 4]
#param convolved_pitch

// Each token's decay and beta. A token past the segment's end changes nothing.
var<workgroup> step_sizes: array<vec2<f32>, TILE>;
// [key or query][token][earlier token / 4]: the product with the earlier token's key, times the decay between the two.
var<workgroup> overlaps: array<vec4<f32>, THREADS>;
// [update or output][token][residual]
var<workgroup> coefficients: array<f32, 4u * THREADS>;

// What a state is multiplied by, from the token `first` up to and including `last`.
fn decay_over(first: vec4<u32>, last: u32) -> vec4<f32> {
    var product = vec4(1.0);
#unroll token TILE
    product *= select(vec4(1.0), vec4(step_sizes[token].x), (first <= vec4(token)) & vec4(token <= last));
#end
    return product;
}

fn solve(residual: u32) {
    var updates: array<f32, TILE>;
#unroll token TILE
    var recalled = vec2(0.0);
#unroll earlier TILE
    if earlier < token {
        let at = 4u * token + earlier / 4u;
        recalled += vec2(overlaps[at][earlier % 4u], overlaps[4u * TILE + at][earlier % 4u]) * updates[earlier];
    }
#end
    updates[token] = step_sizes[token].y * (f32(token == residual) - recalled.x);
    coefficients[token * TILE + residual] = updates[token];
    let own_overlap = overlaps[4u * (TILE + token) + token / 4u][token % 4u];
    coefficients[(TILE + token) * TILE + residual] = recalled.y + own_overlap * updates[token];
#end
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let head = workgroup.x;
    let rows = tile_rows(workgroup.y, TILE);
    let loads = load_heads(id, head, rows.x, rows.y - 1u);
    store_heads(id, loads);
#unroll step 4
    columns[column_start(4u * step + id / 32u) + id % 32u] = loads[step];
#end
    if id < TILE {
        let own = convolved[step_sizes_at(min(rows.x + id, rows.y - 1u), head)].xy;
        step_sizes[id] = select(vec2(1.0, 0.0), own, rows.x + id < rows.y);
    }

    let token = id / 4u % TILE;
    let is_output = id / 4u >= TILE;
    let products = head_products(id);
    overlaps[id] = products * decay_over(id % 4u * 4u + vec4(1u, 2u, 3u, 4u), token);
    workgroupBarrier();
    if id < TILE {
        solve(id);
    }
    workgroupBarrier();

    if rows.x + token < rows.y {
        let at = coefficients_at(rows.x + token, head);
        let own = vec4(coefficients[4u * id], coefficients[4u * id + 1u], coefficients[4u * id + 2u], coefficients[4u * id + 3u]);
        if is_output {
            convolved[at + 4u + id % 4u] = own;
        } else {
            // An update reaches the state only at the tile's end.
            convolved[at + id % 4u] = own * decay_over(vec4(token + 1u), TILE - 1u);
        }
        if is_output && id % 4u == 0u {
            convolved[at + 8u] = decay_over(vec4(0u), token);
        }
    }
}
