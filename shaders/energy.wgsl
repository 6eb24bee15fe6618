// Adds up the squares of a batch's activations: of the selected neurons, and of all.

#import batch
#import threads
#import mask

#buffer read hidden: array<f32> // [token][hidden_pitch]
#buffer write energies: array<vec2<f32>> // [layer] of (selected, all)
#param hidden_pitch
#param neurons
#param layer

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    var own = vec2(0.0);
    for (var token = 0u; token < batch.tokens; token++) {
        for (var neuron = thread_id(thread); neuron < params.neurons; neuron += THREADS) {
            let value = hidden[token * params.hidden_pitch + neuron];
            own += vec2(select(0.0, value * value, is_selected(token, neuron)), value * value);
        }
    }
    let total = reduce(thread, vec4(own, 0.0, 0.0), THREADS, SUM);
    if thread_id(thread) == 0u {
        energies[params.layer] += total.xy;
    }
}
