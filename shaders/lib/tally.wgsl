// Counts the neurons of a list, and those that fired, so that a run can report the bytes it read.

#buffer write tally: array<atomic<u32>>
#param tally_word

fn count_neurons(listed: u32, fired: u32) {
    atomicAdd(&tally[params.tally_word], listed);
    atomicAdd(&tally[params.tally_word + 1u], fired);
}
