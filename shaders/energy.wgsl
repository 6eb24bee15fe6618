// Adds up the squares of one token's activations: of the selected neurons, and of all.

#import threads
#import mask

#buffer read hidden: array<f32> // [neurons]
#buffer write energies: array<vec2<f32>> // [layer] of (selected, all)
#param neurons
#param layer

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    var own = vec2(0.0);
    for (var neuron = thread_id(thread); neuron < params.neurons; neuron += THREADS) {
        let square = hidden[neuron] * hidden[neuron];
        own += vec2(select(0.0, square, is_selected(0u, neuron)), square);
    }
    let total = reduce(thread, vec4(own, 0.0, 0.0), THREADS, SUM);
    if thread_id(thread) == 0u {
        energies[params.layer] += total.xy;
    }
}
