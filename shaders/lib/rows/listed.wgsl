// The rows of listed neurons, two entries at a time.

#import list

fn pair_count() -> u32 {
    return (entry_count() + 1u) / 2u;
}

// Which neurons a pair is.
fn pair_indices(pair: u32) -> vec2<u32> {
    let last = entry_count() - 1u;
    return vec2(entry_neuron(min(2u * pair, last)), entry_neuron(min(2u * pair + 1u, last)));
}

fn pair_rows(pair: u32) -> vec2<u32> {
    let neurons = pair_indices(pair);
    return vec2(neuron_row(neurons.x), neuron_row(neurons.y));
}

fn rows_needed(pair: u32) -> vec2<bool> {
    let listed = vec2(2u * pair, 2u * pair + 1u) < vec2(entry_count());
#if FIRED_ONLY
    // `out` holds the gates. An up row whose ReLU is off need not cross the bus.
    return listed & !(out[own_token * params.out_pitch / 2u + min(pair, pair_count() - 1u)] <= vec2(0.0));
#else
    return listed;
#endif
}
