// Copies to VRAM the neurons that are in this lane's part of several tokens' lists, so that they cross the bus once.
// Those that find no room stay where they are. A workgroup takes NEURONS neighbours, a thread for each.

#import batch
#import counters
#import list
#if MASKED
#import mask
#endif

#buffer read weights: array<vec4<u32>>
// Each neuron's place among the copies, or ABSENT. The copies follow, as [capacity][neuron_stride].
#buffer write common_neurons: array<vec4<u32>>
#param neurons
#param capacity

var<workgroup> places: array<u32, NEURONS>;

fn count_tokens(neuron: u32) -> u32 {
    var tokens = 0u;
    for (var token = 0u; token < batch.tokens; token++) {
        take_list(token);
        let entries = entry_count();
        var is_listed = entries > 0u && entry_neuron(0u) <= neuron && neuron <= entry_neuron(entries - 1u);
#if MASKED
        is_listed &= is_selected(token, neuron);
#endif
        tokens += u32(is_listed);
    }
    return tokens;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let first_neuron = workgroup.x * NEURONS;
    if id < NEURONS {
        var place = ABSENT;
        if first_neuron + id < params.neurons && count_tokens(first_neuron + id) > 1u {
            let next = count_common();
            place = select(ABSENT, next, next < params.capacity);
        }
        if place != ABSENT {
            count_neurons(0u, vec2(1u));
        }
        places[id] = place;
    }
    workgroupBarrier();
    if id < NEURONS / 4u && first_neuron + 4u * id < params.neurons {
        let four = vec4(places[4u * id], places[4u * id + 1u], places[4u * id + 2u], places[4u * id + 3u]);
        common_neurons[first_neuron / 4u + id] = four;
    }

    let chunks = params.neuron_stride;
    for (var index = 0u; index < NEURONS; index++) {
        let place = places[index];
        for (var at = id; at < chunks && place != ABSENT; at += 4u * THREADS) {
            // Four loads in flight hide the bus's latency.
            var loaded: array<vec4<u32>, 4>;
#unroll step 4
            if at + step * THREADS < chunks {
                loaded[step] = weights[(first_neuron + index) * chunks + at + step * THREADS];
            }
#end
#unroll step 4
            if at + step * THREADS < chunks {
                common_neurons[params.place_chunks + place * chunks + at + step * THREADS] = loaded[step];
            }
#end
        }
    }
}
