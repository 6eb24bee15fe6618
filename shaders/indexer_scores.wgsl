// Scores each whole block for the tokens that have more than they may see. A thread has one block at a time, for one of
// the tokens from `first_token` on.

#import batch
#import block_keys
#import slots
#import sparse

#buffer read queries: array<vec4<f32>> // [token][HEADS][HEAD_CHUNKS]
#buffer read keys: array<vec4<f32>>
#buffer write scores: array<f32> // [token - first_token][score_pitch]
#param first_token
#param score_pitch

var<workgroup> own_queries: array<vec4<f32>, HEADS * HEAD_CHUNKS>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) id: u32,
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let token = params.first_token + workgroup.y;
    if token >= batch.tokens {
        return;
    }
    let row = batch.rows[token];
    let blocks = whole_blocks(row.position);
    if blocks <= TOP_BLOCKS || workgroup.x * THREADS >= blocks {
        return;
    }
    for (var chunk = id; chunk < HEADS * HEAD_CHUNKS; chunk += THREADS) {
        own_queries[chunk] = queries[token * HEADS * HEAD_CHUNKS + chunk];
    }
    workgroupBarrier();

    for (var block = workgroup.x * THREADS + id; block < blocks; block += grid.x * THREADS) {
        let slot = slot_of(row, (block + 1u) * BLOCK_TOKENS - 1u);
        var sums = array<vec4<f32>, HEADS>();
        for (var start = 0u; start < HEAD_CHUNKS; start += DEPTH) {
            // All the loads of DEPTH steps are issued before the first is used.
            var chunks: array<vec4<f32>, DEPTH>;
#unroll step DEPTH
            chunks[step] = keys[key_index(slot, start + step)];
#end
#unroll step DEPTH
#unroll head HEADS
            sums[head] = fma(chunks[step], own_queries[head * HEAD_CHUNKS + start + step], sums[head]);
#end
#end
        }
        var score = 0.0;
#unroll head HEADS
        score += max((sums[head].x + sums[head].y) + (sums[head].z + sums[head].w), 0.0);
#end
        scores[workgroup.y * params.score_pitch + block] = score;
    }
}
