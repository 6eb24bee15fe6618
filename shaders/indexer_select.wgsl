// Finds a token's TOP_BLOCKS best blocks by a radix select, and lists the positions that it sees (lib/sparse.wgsl).
// A workgroup of 256 threads has one of the tokens from `first_token` on.
//
// A long context takes two rounds, so that no workgroup has many scores. With HEATS each takes one `span` of blocks, and
// leaves its best as candidates. With FINAL it chooses among those.

#import batch
#import sparse

#param first_token
#if FINAL
#buffer read candidates: array<vec2<u32>> // [token - first_token][candidate_pitch] of (score, block)
#param candidate_pitch
#param span
#else
#buffer read scores: array<u32> // [token - first_token][score_pitch], f32
#param score_pitch
#endif
#if HEATS
#buffer write candidates: array<vec2<u32>>
#param candidate_pitch
#param span
#else
#import slots
#buffer write visible: array<u32> // [token][VISIBLE_PITCH]
#endif

var<workgroup> bins: array<atomic<u32>, THREADS>;
var<workgroup> totals: array<u32, THREADS>;
var<workgroup> sixteens: array<u32, 16>; // sums of `totals`
var<workgroup> found: vec2<u32>;

// The bits of a score, which rise with it, and its block.
fn entry(line: u32, index: u32) -> vec2<u32> {
#if FINAL
    return candidates[line * params.candidate_pitch + index];
#else
    return vec2(scores[line * params.score_pitch + index] & 0x7fffffffu, index);
#endif
}

// The sum of `value` over the threads before this one. Every thread must call it.
fn sum_before(id: u32, value: u32) -> u32 {
    workgroupBarrier();
    totals[id] = value;
    workgroupBarrier();
    var sum = 0u;
#unroll other 16
    sum += select(0u, totals[id / 16u * 16u + other], other < id % 16u);
#end
    if id % 16u == 15u {
        sixteens[id / 16u] = sum + value;
    }
    workgroupBarrier();
#unroll other 16
    sum += select(0u, sixteens[other], other < id / 16u);
#end
    return sum;
}

// The lowest score among the `wanted` best of the entries from `first` up to `end`, and how many of those have it.
fn lowest_kept(id: u32, line: u32, first: u32, end: u32, wanted: u32) -> vec2<u32> {
    var known = vec2(0u, wanted);
    for (var byte = 0u; byte < 4u; byte++) {
        atomicStore(&bins[id], 0u);
        workgroupBarrier();
        for (var start = first + id; start < end; start += 4u * THREADS) {
            // All the loads are issued before the first is used.
            var digits: array<u32, 4>;
#unroll step 4
            digits[step] = entry(line, min(start + step * THREADS, end - 1u)).x >> (24u - 8u * byte);
#end
#unroll step 4
            if start + step * THREADS < end && digits[step] / 256u == known.x {
                atomicAdd(&bins[255u - digits[step] % 256u], 1u);
            }
#end
        }
        workgroupBarrier();
        let count = atomicLoad(&bins[id]);
        let higher = sum_before(id, count);
        if higher < known.y && known.y <= higher + count {
            found = vec2(known.x * 256u + 255u - id, known.y - higher);
        }
        workgroupBarrier();
        known = found;
    }
    return known;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let line = workgroup.y;
    let token = params.first_token + line;
    if token >= batch.tokens {
        return;
    }
    let row = batch.rows[token];
    let blocks = whole_blocks(row.position);
#if HEATS
    let first = workgroup.x * params.span;
    let end = min(first + params.span, blocks);
#else
    // The positions that need no choosing are those of the unfinished block or, in a short context, all.
    let length = sparse_length(row.position);
    for (var at = select(0u, TOP_BLOCKS * BLOCK_TOKENS, blocks > TOP_BLOCKS) + id; at < length; at += THREADS) {
        visible[token * VISIBLE_PITCH + at] = slot_of(row, row.position + 1u - length + at);
    }
    let first = 0u;
#if FINAL
    let end = blocks / params.span * TOP_BLOCKS + min(blocks % params.span, TOP_BLOCKS);
#else
    let end = blocks;
#endif
#endif
    if blocks <= TOP_BLOCKS || first >= end {
        return;
    }
    let lowest = lowest_kept(id, line, first, end, min(end - first, TOP_BLOCKS));

    // Each thread takes a run of entries, so that the blocks stay in order and the earlier of equal scores are kept.
    let run = (end - first + THREADS - 1u) / THREADS;
    let own_first = first + id * run;
    let own_end = min(own_first + run, end);
    var counts = vec2(0u);
    for (var index = own_first; index < own_end; index++) {
        let score = entry(line, index).x;
        counts += vec2(u32(score > lowest.x), u32(score == lowest.x));
    }
    var ties = sum_before(id, counts.y);
    var place = sum_before(id, counts.x) + min(ties, lowest.y);
    for (var index = own_first; index < own_end; index++) {
        let own = entry(line, index);
        if own.x > lowest.x || (own.x == lowest.x && ties < lowest.y) {
#if HEATS
            candidates[line * params.candidate_pitch + workgroup.x * TOP_BLOCKS + place] = own;
#else
            for (var offset = 0u; offset < BLOCK_TOKENS; offset++) {
                visible[token * VISIBLE_PITCH + place * BLOCK_TOKENS + offset] = slot_of(row, own.y * BLOCK_TOKENS + offset);
            }
#endif
            place++;
        }
        ties += u32(own.x == lowest.x);
    }
}
