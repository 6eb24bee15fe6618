// Rows of activations on their way into a matrix product, with an optional norm, activation or gate.

#import threads
#if SILU
#import sigmoid
#endif
#if OUTPUT_GATE
#import output_gate
#endif

#buffer read source: array<vec4<f32>> // [token][source_pitch / 4]
#param source_pitch
#param columns
#if ROW_STEPS
#buffer read norm_weights: array<vec4<f32>> // [columns / 4], and with LAYER_NORM as many biases
#param epsilon: f32
#endif

// Four values of a row; zero past its end.
fn load_source(token: u32, chunk: u32) -> vec4<f32> {
    let within = min(chunk, (params.columns - 1u) / 4u);
#if OUTPUT_GATE
    let values = source[token * params.source_pitch / 4u + within] * output_gate(token, within);
#else
    let values = source[token * params.source_pitch / 4u + within];
#endif
    var kept = vec4(4u * chunk) + vec4(0u, 1u, 2u, 3u) < vec4(params.columns);
#if RELU
    kept &= !(values <= vec4(0.0));
#endif
#if SILU
    return select(vec4(0.0), values * sigmoid(values), kept);
#else
    return select(vec4(0.0), values, kept);
#endif
}

#if LAYER_NORM
// The row's mean, and the inverse of its deviation.
var<private> moments: vec2<f32>;

// Sets `moments` for a token's row. Every thread of the workgroup must call it before `weighted`.
fn measure_row(thread: Thread, token: u32) {
    var sums = vec2(0.0);
#unroll step ROW_STEPS
    let values = load_source(token, step * THREADS + thread_id(thread));
    sums += vec2(dot(values, vec4(1.0)), dot(values, values));
#end
    let means = reduce(thread, vec4(sums, 0.0, 0.0), THREADS, SUM).xy / f32(params.columns);
    moments = vec2(means.x, inverseSqrt(abs(means.y - means.x * means.x) + params.epsilon));
}

fn weighted(values: vec4<f32>, chunk: u32) -> vec4<f32> {
    let chunks = params.columns / 4u;
    let at = min(chunk, chunks - 1u);
    return select(vec4(0.0), (values - moments.x) * moments.y * norm_weights[at] + norm_weights[chunks + at], chunk < chunks);
}
#else
// An RMS norm is `weighted(..) * norm_factor(..)`.
fn weighted(values: vec4<f32>, chunk: u32) -> vec4<f32> {
#if RMS_NORM
    return values * norm_weights[min(chunk, params.columns / 4u - 1u)];
#else
    return values;
#endif
}
#endif

fn norm_factor(sum_of_squares: f32) -> f32 {
#if RMS_NORM
    return inverseSqrt(sum_of_squares / f32(params.columns) + params.epsilon);
#else
    return 1.0;
#endif
}
