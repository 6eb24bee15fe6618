// Row dot products for one token (GEMV). A TEAM of threads shares TEAM_ROWS rows, two or
// four; each thread takes whole groups. ROWS says which rows, FINISH what becomes of the results.

#import threads
#import weights
#import rows/$ROWS
#import finish/$FINISH

#if INTEGER_DOT
#buffer read input_quants: array<vec4<u32>> // [2][GROUPS]: the low halves, then the high ones
#buffer read input_scales: array<vec2<f32>> // [GROUPS] of (scale, sum of the values)

struct Input { low: vec4<u32>, high: vec4<u32>, scale: f32, sum: f32 }

fn load_input(group: u32) -> Input {
    let scales = input_scales[group];
    return Input(input_quants[group], input_quants[GROUPS + group], scales.x, scales.y);
}

fn dot_bytes(a: vec4<u32>, b: vec4<u32>) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn dot_group(raw: Raw, input: Input) -> f32 {
    let group = decode(raw);
    let low = dot_bytes(group.low, input.low);
    let high = dot_bytes(group.high, input.high);
    let scaled = select(group.scale.x * f32(low + high), dot(group.scale, vec2(f32(low), f32(high))), SPLIT_SCALES);
    return scaled * input.scale - select(group.offset * input.sum, 0.0, SIGNED);
}
#else
#buffer read input: array<vec4<f32>> // [GROUPS][8]

fn load_input(group: u32) -> Floats {
    var values: Floats;
#unroll chunk 8
    values[chunk] = input[8u * group + chunk];
#end
    return values;
}

fn dot_group(raw: Raw, input: Floats) -> f32 {
    let values = floats(raw);
    var sum = vec4(0.0);
#unroll chunk 8
    sum += values[chunk] * input[chunk];
#end
    return dot(sum, vec4(1.0));
}
#endif

const TEAMS = THREADS / TEAM;
const TEAM_PAIRS = TEAM_ROWS / 2u;

fn dot_rows(first_pair: u32, member: u32) -> vec4<f32> {
    let rows = vec4(pair_rows(first_pair), pair_rows(first_pair + 1u));
    let needed = vec4(rows_needed(first_pair), rows_needed(first_pair + 1u));
    var sums = vec4(0.0);
    for (var start = 0u; start < GROUPS; start += TEAM * DEPTH) {
        // All the loads of DEPTH steps are issued before the first is used.
        var raws: array<array<Raw, TEAM_ROWS>, DEPTH>;
#unroll step DEPTH
        let group = min(start + step * TEAM + member, GROUPS - 1u);
#unroll row TEAM_ROWS
        if needed[row] {
            raws[step][row] = fetch(rows[row], GROUPS, group);
        }
#end
#end
#unroll step DEPTH
        let group = start + step * TEAM + member;
        let values = load_input(min(group, GROUPS - 1u));
#unroll row TEAM_ROWS
        sums[row] += select(0.0, dot_group(raws[step][row], values), needed[row] && group < GROUPS);
#end
#end
    }
    return sums;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let id = thread_id(thread);
    let member = id % TEAM;
    let pairs = pair_count();
    // The grid is fixed, though a list's length varies and a matrix may exceed any grid.
    for (var start = workgroup.x * TEAMS * TEAM_PAIRS; start < pairs; start += grid.x * TEAMS * TEAM_PAIRS) {
        let first_pair = start + id / TEAM * TEAM_PAIRS;
        let sums = reduce(thread, dot_rows(first_pair, member), TEAM, SUM);
        if member < TEAM_PAIRS && first_pair + member < pairs {
            finish(0u, first_pair + member, select(sums.xy, sums.zw, member == 1u));
        }
    }
}
