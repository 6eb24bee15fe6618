// GEMV: row dot products for TOKENS tokens at a time. A TEAM of threads shares TEAM_ROWS rows, two or
// four; each thread takes whole groups. ROWS says which rows, EPILOGUE what becomes of the results.
//
// The order of a sum depends only on TEAM and the subgroup's width, so a token gets the same bits whatever runs beside it.

#import batch
#import threads
#import input
#import rows/$ROWS
#import epilogue/$EPILOGUE
#if ROUTED
#import routed
#endif
#if PREFETCHES
#import prefetch
#endif

const TEAMS = THREADS / TEAM;
const TEAM_PAIRS = TEAM_ROWS / 2u;

// A sum for each token and row.
alias Sums = array<vec4<f32>, TOKENS>;

// Tokens past the batch's last have stale inputs, and their sums go unused.
fn dot_rows(first_pair: u32, member: u32, first_token: u32) -> Sums {
    let rows = vec4(pair_rows(first_pair), pair_rows(first_pair + 1u));
    let needed = vec4(rows_needed(first_pair), rows_needed(first_pair + 1u));
    var sums = Sums();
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
        // Decoding a group is the same for every token, so the compiler does it once.
#unroll token TOKENS
        let values = load_input(first_token + token, min(group, GROUPS - 1u));
#unroll row TEAM_ROWS
        let sum = sums[token][row];
        sums[token][row] = select(sum, add_dot(sum, raws[step][row], values), needed[row] && group < GROUPS);
#end
#end
#end
    }
    return sums;
}

// Adds up a team's sums as `reduce` would, and gives each thread those of token `id % TOKENS`.
fn reduce_tokens(thread: Thread, own: Sums) -> vec4<f32> {
    let id = thread_id(thread);
    var sums = own;
#if HALVINGS
    // At each level a thread hands half of its tokens to its partner, so most of the exchanges are saved.
#unroll level HALVINGS
    let is_odd = (id & (1u << level)) != 0u;
#unroll pair TOKEN_PAIRS
    if pair < (TOKEN_PAIRS >> level) {
        let even = sums[2u * pair];
        let odd = sums[2u * pair + 1u];
        sums[pair] = select(even, odd, is_odd) + exchange(select(odd, even, is_odd), 1u << level);
    }
#end
#end
    return reduce_apart(thread, sums[0], TEAM, TOKENS, SUM);
#else
    var total = vec4(0.0);
#unroll token TOKENS
    total = select(total, reduce(thread, sums[token], TEAM, SUM), id % TOKENS == token);
#end
    return total;
#endif
}

// Multiplies a team's rows by so many `tokens` from the first on. Their results go to the rows from `first_output` on.
fn multiply(thread: Thread, first_pair: u32, pairs: u32, first_token: u32, tokens: u32, first_output: u32) {
    let member = thread_id(thread) % TEAM;
    let sums = reduce_tokens(thread, dot_rows(first_pair, member, first_token));
    let token = member % TOKENS;
    let pair = member / TOKENS;
    if token < tokens && pair < TEAM_PAIRS && first_pair + pair < pairs {
        epilogue(first_output + token, first_pair + pair, select(sums.xy, sums.zw, pair == 1u));
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) place: vec3<u32>, @builtin(num_workgroups) whole_grid: vec3<u32>) {
    let id = thread_id(thread);
#if PREFETCHES
    // The workgroups that prefetch come first, since they take longest.
    let prefetching = vec3(params.prefetching_workgroups, 0u, 0u);
    if place.x < prefetching.x {
        if place.y == 0u {
            prefetch(id, place.x);
        }
        return;
    }
#else
    const prefetching = vec3(0u);
#endif
    let workgroup = place - prefetching;
    let grid = whole_grid - prefetching;
#if LISTED
    let token = take_list(workgroup.y);
#else
    const token = 0u;
#endif
#if ROUTED
    let first_route = params.first_route + workgroup.y;
    if !take_route(first_route) {
        return;
    }
#endif
#if SEVERAL_TOKENS
    // Neighbouring workgroups take the same rows for other tokens, so that the rows come from the cache.
    let index = workgroup.y * grid.x + workgroup.x;
    let block = index / grid.y;
    let first_token = index % grid.y * TOKENS;
#else
    let block = workgroup.x;
#endif
#if HOLDS_CODEBOOK
    hold_codebook(id);
#endif
    let pairs = pair_count();
    // The grid is fixed, though a list's length varies and a matrix may exceed any grid.
    for (var start = block * TEAMS * TEAM_PAIRS; start < pairs; start += grid.x * TEAMS * TEAM_PAIRS) {
        let first_pair = start + id / TEAM * TEAM_PAIRS;
#if ROUTED
#if FILLS
        fill(id, start, min(start + TEAMS * TEAM_PAIRS, pairs));
#endif
        for (var route = first_route; route != ABSENT; route = next_route(route, params.first_route + grid.y)) {
            choice = route % TOP_K;
            multiply(thread, first_pair, pairs, route / TOP_K, 1u, route);
        }
#else
#if SEVERAL_TOKENS
#if OUTPUT_ROWS
        let tokens = batch.output_count;
#else
        let tokens = batch.tokens;
#endif
        multiply(thread, first_pair, pairs, first_token, tokens - first_token, first_token);
#else
        multiply(thread, first_pair, pairs, token, 1u, token);
#endif
#endif
    }
}
