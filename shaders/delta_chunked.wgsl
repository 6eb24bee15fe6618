// The chunked form of `delta_rule`: advances each segment's state a tile of tokens at a time, by the coefficients of
// `delta_solve`. A workgroup has 16 lines of one head's matrix, and a thread keeps four keys of four lines in registers.

#import batch
#import history
#import delta_tiles

#buffer read projected: array<vec4<f32>> // [token][projected_pitch / 4]
#buffer read convolved: array<vec4<f32>> // [token][convolved_pitch / 4]
#buffer write states: array<vec4<f32>>
#buffer write out: array<vec4<f32>> // [token][VALUE_WIDTH / 4]
#param projected_pitch
#param convolved_pitch

// Both are [token][quad of lines].
var<workgroup> residuals: array<vec4<f32>, 4u * TILE>;
var<workgroup> updates: array<vec4<f32>, 4u * TILE>;

// One thread's part of a tile. The first half of the threads each find a token's update, and the rest its output.
struct Inputs {
    heads: HeadLoads,
    values: vec4<f32>,
    coefficients: array<vec4<f32>, 4>,
    decay_so_far: f32,
    tile_decay: f32,
}

// Tokens past `last` repeat it.
fn inputs_of(id: u32, first_line: u32, first: u32, last: u32) -> Inputs {
    let head = first_line / HEAD_SIZE;
    let token = min(first + id / 4u % TILE, last);
    var inputs: Inputs;
    inputs.heads = load_heads(id, head, first, last);
    inputs.values = convolved[(token * params.convolved_pitch + 2u * KEY_WIDTH + first_line) / 4u + id % 4u];
#unroll chunk 4
    inputs.coefficients[chunk] = convolved[coefficients_at(token, head) + id / (4u * TILE) * 4u + chunk];
#end
    inputs.decay_so_far = convolved[coefficients_at(token, head) + 8u].x;
    inputs.tile_decay = convolved[coefficients_at(min(first + TILE - 1u, last), head) + 8u].x;
    return inputs;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let segment = batch.segments[workgroup.y];
    let first_row = batch.rows[segment.first_row];
    let first_line = 16u * workgroup.x;
    let quad = id % 4u;
    let chunk = id / 4u;
    let is_output = id >= 4u * TILE;
    let start = state_start(first_row.state) + (first_line + 4u * quad) * HEAD_CHUNKS + chunk;

    var held: array<vec4<f32>, 4>;
#unroll line 4
    if first_row.position > 0u && chunk < HEAD_CHUNKS {
        held[line] = states[start + line * HEAD_CHUNKS];
    }
#end
    var next = inputs_of(id, first_line, segment.first_row, segment.end_row - 1u);
    for (var first = segment.first_row; first < segment.end_row; first += TILE) {
        let inputs = next;
        workgroupBarrier();
        store_heads(id, inputs.heads);
#unroll line 4
        columns[column_start(4u * quad + line) + chunk] = held[line];
#end
        // Loaded a tile ahead, to arrive while this one is computed.
        next = inputs_of(id, first_line, first + TILE, segment.end_row - 1u);

        let recalled = inputs.decay_so_far * head_products(id);
        if !is_output {
            residuals[id] = inputs.values - recalled;
        }
        workgroupBarrier();

        var sum = vec4(0.0);
#unroll other TILE
        sum += inputs.coefficients[other / 4u][other % 4u] * residuals[4u * other + quad];
#end
        let token = first + id / 4u % TILE;
        if !is_output {
            updates[id] = select(vec4(0.0), sum, token < segment.end_row);
        } else if token < segment.end_row {
            out[(token * VALUE_WIDTH + first_line) / 4u + quad] = recalled + sum;
        }
        workgroupBarrier();

#unroll line 4
        held[line] *= inputs.tile_decay;
#end
#unroll other TILE
        let key = tile_heads[other * PITCH + chunk];
        let update = updates[4u * other + quad];
#unroll line 4
        held[line] += update[line] * key;
#end
#end
    }
#unroll line 4
    if chunk < HEAD_CHUNKS {
        states[start + line * HEAD_CHUNKS] = held[line];
    }
#end
    // There are eight threads for each value, which is more than there are chunks of channels.
    if workgroup.x * THREADS + id < QKV_WIDTH / 4u {
        remember(segment, workgroup.x * THREADS + id);
    }
}
