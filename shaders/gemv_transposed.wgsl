// Transposed GEMV, for a token in each row of the grid:
// partials += hidden[entry] * (the down row of that list entry).
// A thread owns one group of columns. The entries are dealt out over the grid's z, each with its
// own partial sum, so that no float atomics are needed and the order of addition is fixed.

#import firing
#import weights
#import list
#if COUNTED
#import counters
#endif

#buffer read hidden: array<f32> // [token][hidden_pitch]
#buffer write partials: array<vec4<f32>> // [token][grid.z][GROUPS][8]
#param hidden_pitch

// Threads that share a group of columns.
const DEALT = THREADS / WORKGROUP_GROUPS;

var<workgroup> sums_of_threads: array<array<vec4<f32>, THREADS>, 4>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) id: u32,
    @builtin(workgroup_id) workgroup: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
#if HOLDS_CODEBOOK
    hold_codebook(id);
#endif
    let token = take_list(workgroup.y);
    let column = id % WORKGROUP_GROUPS;
    let hand = id / WORKGROUP_GROUPS;
    let group = workgroup.x * WORKGROUP_GROUPS + column;
    let entries = select(0u, entry_count(), group < GROUPS);

    var sums: Floats;
    var read = vec2(0u);
    for (var entry = workgroup.z * DEALT + hand; entry < entries; entry += grid.z * DEALT) {
        let factor = hidden[token * params.hidden_pitch + entry];
        let row = entry_row(entry);
        if has_fired(factor) {
            let values = floats(fetch(row, GROUPS, group));
#unroll chunk 8
            sums[chunk] = fma(vec4(factor), values[chunk], sums[chunk]);
#end
        }
        read += select(vec2(0u), vec2(1u, u32(has_fired(factor))), is_read_in_place(row));
    }

#if COUNTED
    if group == 0u {
        count_neurons(select(0u, entries, workgroup.z == 0u && hand == 0u), read);
    }
#endif

    // Half of the chunks at a time fit in the least workgroup memory that WebGPU allows.
#unroll part 2
    workgroupBarrier();
#unroll chunk 4
    sums_of_threads[chunk][id] = sums[4u * part + chunk];
#end
    workgroupBarrier();
    if hand < 4u && group < GROUPS {
        var total = vec4(0.0);
        for (var other = column; other < THREADS; other += WORKGROUP_GROUPS) {
            total += sums_of_threads[hand][other];
        }
        partials[((token * grid.z + workgroup.z) * GROUPS + group) * 8u + 4u * part + hand] += total;
    }
#end
}
