// The bias that is added to the result of each of a call's rows.

#buffer read biases: array<f32>
#param first_bias
#if ROUTED
#param expert_bias_pitch
#endif

// In a routed product, each expert has its own.
fn bias_of(row: u32) -> f32 {
    var first = params.first_bias;
#if ROUTED
#if ROUTED_BY_BATCH
    first += expert_batch.expert * params.expert_bias_pitch;
#else
    first += taken.expert * params.expert_bias_pitch;
#endif
#endif
    return biases[first + row];
}

fn pair_biases(rows: vec2<u32>) -> vec2<f32> {
    return vec2(bias_of(rows.x), bias_of(rows.y));
}
