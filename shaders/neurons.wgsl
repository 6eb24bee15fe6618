// Whole listed neurons for one token: partials += activate(gate · input) (up · input) down.
// The entries are dealt out over the workgroups, and each thread keeps OWN_GROUPS groups of columns.
//
// Three neurons are under way at once: a step uses the up and down rows of the last one, finds
// whether this one fires, and fetches the gate row of the next.

#import threads
#import input
#import list
#import activation
#import tally

#buffer write partials: array<vec4<f32>> // [grid.x][GROUPS][8]
// In chunks, from the gate row.
#param up_offset
#param down_offset

alias Row = array<Raw, OWN_GROUPS>;

fn fetch_row(row: u32, id: u32) -> Row {
    var raws: Row;
#unroll own OWN_GROUPS
    raws[own] = fetch(row, GROUPS, min(own * THREADS + id, GROUPS - 1u));
#end
    return raws;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let id = thread_id(thread);
    let entries = entry_count();
    if workgroup.x >= entries {
        return;
    }
    var inputs: array<Input, OWN_GROUPS>;
#unroll own OWN_GROUPS
    inputs[own] = load_input(min(own * THREADS + id, GROUPS - 1u));
#end

    var sums: array<Floats, OWN_GROUPS>;
    var row = entry_row(workgroup.x);
    var gate = fetch_row(row, id);
    var up: Row;
    var down: Row;
    var activated = 0.0;
    var fired = 0u;
    for (var entry = workgroup.x; entry < entries + grid.x; entry += grid.x) {
        let next_row = entry_row(min(entry + grid.x, entries - 1u));
        var own_dots = vec2(0.0);
#unroll own OWN_GROUPS
        let products = vec2(dot_group(gate[own], inputs[own]), dot_group(up[own], inputs[own]));
        own_dots += select(vec2(0.0), products, own * THREADS + id < GROUPS);
#end
        if entry + grid.x < entries {
            gate = fetch_row(next_row, id);
        }
        let dots = reduce(thread, vec4(own_dots, 0.0, 0.0), THREADS, SUM);

        if has_fired(activated) {
#unroll own OWN_GROUPS
            let values = floats(down[own]);
#unroll chunk 8
            sums[own][chunk] += activated * dots.y * values[chunk];
#end
#end
            fired++;
        }
        activated = select(0.0, activate(dots.x), entry < entries);
        if has_fired(activated) {
            up = fetch_row(row + params.up_offset, id);
            down = fetch_row(row + params.down_offset, id);
        }
        row = next_row;
    }

    if id == 0u {
        count_neurons(select(0u, entries, workgroup.x == 0u), fired);
    }
#unroll own OWN_GROUPS
    if own * THREADS + id < GROUPS {
#unroll chunk 8
        partials[(workgroup.x * GROUPS + own * THREADS + id) * 8u + chunk] += sums[own][chunk];
#end
    }
#end
}
