// Counts the neurons of a lane, so that a run can report the bytes that it read. The words are those of `NeuronCounts`.

#buffer write counters: array<atomic<u32>>
#param counter_word

// `read` counts the neurons whose gate rows were read, and those whose other rows were.
fn count_neurons(listed: u32, read: vec2<u32>) {
    atomicAdd(&counters[params.counter_word], listed);
    atomicAdd(&counters[params.counter_word + 1u], read.x);
    atomicAdd(&counters[params.counter_word + 2u], read.y);
}

// Counts a neuron that several tokens want, and returns how many there were before it.
fn count_common() -> u32 {
    return atomicAdd(&counters[params.counter_word + 3u], 1u);
}
