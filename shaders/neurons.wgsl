// Runs whole listed neurons, for a token in each row of the grid:
// partials += activate(gate · input + bias) (up · input) down.
// The entries are dealt out over the workgroups, and each thread keeps OWN_GROUPS groups of columns.
//
// Three neurons are under way at once: a step uses the up and down rows of the last one, finds
// whether this one fires, and fetches the gate row of the next. Rows pass through workgroup memory,
// since the bus is quickest in whole lines and a format's narrow planes would come in halves.

#import threads
#import input
#import list
#import activation
#import counters
#if BIASED
#import bias
#endif

#buffer write partials: array<vec4<f32>> // [token][grid.x][GROUPS][8]

// A neuron is its gate row, an up row if it HAS_UP, and its down row, side by side.
const REST_CHUNKS = HELD_CHUNKS - ROW_CHUNKS;

#if HOT_GATES
#buffer read hot_gates: array<vec4<u32>> // [neuron][ROW_CHUNKS], for the first neurons
#param hot_gate_rows
#endif

fn has_hot_gate(neuron: u32) -> bool {
#if HOT_GATES
    return neuron < params.hot_gate_rows;
#else
    return false;
#endif
}

// A chunk of the gate row of a neuron whose rows start at `row`.
fn gate_chunk(neuron: u32, row: u32, chunk: u32) -> vec4<u32> {
#if HOT_GATES
    if has_hot_gate(neuron) {
        return hot_gates[neuron * ROW_CHUNKS + chunk];
    }
#endif
    return stored_chunk(row + chunk);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let id = thread_id(thread);
    let token = take_list(workgroup.y);
    let entries = entry_count();
    if workgroup.x >= entries {
        return;
    }
#if HOLDS_CODEBOOK
    hold_codebook(id);
#endif
    var inputs: array<Input, OWN_GROUPS>;
#unroll own OWN_GROUPS
    inputs[own] = load_input(token, min(own * THREADS + id, GROUPS - 1u));
#end

    var sums: array<Floats, OWN_GROUPS>;
    var neuron = entry_neuron(workgroup.x);
    var row = neuron_row(neuron);
    var gate: array<vec4<u32>, GATE_LOADS>;
    var rest: array<vec4<u32>, REST_LOADS>;
#unroll load GATE_LOADS
    if load * THREADS + id < ROW_CHUNKS {
        gate[load] = gate_chunk(neuron, row, load * THREADS + id);
    }
#end
    var activated = 0.0;
    var read = vec2(0u);
    for (var entry = workgroup.x; entry < entries + grid.x; entry += grid.x) {
        let next_neuron = entry_neuron(min(entry + grid.x, entries - 1u));
        let next_row = neuron_row(next_neuron);
#if BIASED
        let bias = bias_of(neuron);
#endif
#unroll load GATE_LOADS
        if load * THREADS + id < ROW_CHUNKS {
            held[load * THREADS + id] = gate[load];
        }
#end
#unroll load REST_LOADS
        if load * THREADS + id < REST_CHUNKS {
            held[ROW_CHUNKS + load * THREADS + id] = rest[load];
        }
#end
#unroll load GATE_LOADS
        if load * THREADS + id < ROW_CHUNKS && entry + grid.x < entries {
            gate[load] = gate_chunk(next_neuron, next_row, load * THREADS + id);
        }
#end
        workgroupBarrier();

        var own_dots = vec2(0.0);
        var down: array<Raw, OWN_GROUPS>;
#unroll own OWN_GROUPS
        let group = min(own * THREADS + id, GROUPS - 1u);
        let gate_dot = add_dot(own_dots.x, fetch(0u, GROUPS, group), inputs[own]);
#if HAS_UP
        let up_dot = add_dot(own_dots.y, fetch(ROW_CHUNKS, GROUPS, group), inputs[own]);
#else
        let up_dot = 0.0;
#endif
        own_dots = select(own_dots, vec2(gate_dot, up_dot), own * THREADS + id < GROUPS);
        down[own] = fetch(REST_CHUNKS, GROUPS, group);
#end
        var dots = reduce(thread, vec4(own_dots, 0.0, 0.0), THREADS, SUM);
#if BIASED
        dots.x += bias;
#endif
#if !HAS_UP
        dots.y = 1.0;
#endif

        let last = activated;
        activated = select(0.0, activate(dots.x), entry < entries);
#unroll load REST_LOADS
        if load * THREADS + id < REST_CHUNKS && has_fired(activated) {
            rest[load] = stored_chunk(row + ROW_CHUNKS + load * THREADS + id);
        }
#end
        if has_fired(last) {
#unroll own OWN_GROUPS
            let values = floats(down[own]);
#unroll chunk 8
            sums[own][chunk] = fma(vec4(last * up_factor(dots.y)), values[chunk], sums[own][chunk]);
#end
#end
        }
        let rows_read = vec2(!has_hot_gate(neuron), has_fired(activated));
        read += select(vec2(0u), vec2<u32>(rows_read), entry < entries && is_read_in_place(row));
        neuron = next_neuron;
        row = next_row;
    }

    if id == 0u {
        count_neurons(select(0u, entries, workgroup.x == 0u), read);
    }
#unroll own OWN_GROUPS
    if own * THREADS + id < GROUPS {
#unroll chunk 8
        partials[((token * grid.x + workgroup.x) * GROUPS + own * THREADS + id) * 8u + chunk] += sums[own][chunk];
#end
    }
#end
}
