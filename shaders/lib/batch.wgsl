// What changes from one forward pass to the next. It sits in a buffer so that commands can be
// encoded before it is known.

struct Batch {
    position: u32, // of the first token
    tokens: u32,
    threshold: f32, // the least predictor score that selects a neuron
    ignores_sketch: u32, // not 0 in a prompt or an exact run
    easing: f32, // what is taken off that for the tokens in `eased`
    eased: array<vec4<u32>, 4>, // a bit for each token
}

#buffer uniform batch: Batch
