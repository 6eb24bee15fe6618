// Rows of activations on their way into a matrix product, with an optional RMS norm or ReLU.

#buffer read source: array<vec4<f32>> // [token][source_pitch / 4]
#param source_pitch
#param columns
#if NORMALISE
#buffer read norm_weights: array<vec4<f32>> // [columns / 4]
#param epsilon: f32
#endif

// Four values of a row; zero past its end.
fn load_source(token: u32, chunk: u32) -> vec4<f32> {
    let values = source[token * params.source_pitch / 4u + min(chunk, (params.columns - 1u) / 4u)];
    var kept = vec4(4u * chunk) + vec4(0u, 1u, 2u, 3u) < vec4(params.columns);
#if RELU
    kept &= !(values <= vec4(0.0));
#endif
    return select(vec4(0.0), values, kept);
}

// The norm is `weighted(..) * norm_factor(..)`.
fn weighted(values: vec4<f32>, chunk: u32) -> vec4<f32> {
#if NORMALISE
    return values * norm_weights[min(chunk, params.columns / 4u - 1u)];
#else
    return values;
#endif
}

fn norm_factor(sum_of_squares: f32) -> f32 {
#if NORMALISE
    return inverseSqrt(sum_of_squares / f32(params.columns) + params.epsilon);
#else
    return 1.0;
#endif
}
