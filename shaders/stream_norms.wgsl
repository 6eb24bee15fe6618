// Adds the last block's output to each residual stream, and takes the stream's RMS norm over the number of streams.
// With GEMV_INPUT the norms become a product's input at once. A workgroup has one stream of one token.

#import streams
#import threads

#buffer read norm_weights: array<vec4<f32>> // [STREAMS][STREAM_CHUNKS]
#param epsilon: f32
#if GEMV_INPUT
#import store_input
#else
#buffer write out: array<vec4<f32>> // [token][STREAMS][STREAM_CHUNKS]
#endif

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let stream = workgroup.x;
    let token = workgroup.y;
    var own: array<vec4<f32>, STEPS>;
    var squares = vec4(0.0);
#unroll step STEPS
    own[step] = joined(token, stream, step * THREADS + thread_id(thread));
    squares = fma(own[step], own[step], squares);
#end
    let mean = reduce(thread, vec4(dot(squares, vec4(1.0))), THREADS, SUM).x / STREAM_SIZE;
    let factor = inverseSqrt(mean + params.epsilon) / f32(STREAMS);

#unroll step STEPS
    let chunk = step * THREADS + thread_id(thread);
    let in_row = stream * STREAM_CHUNKS + min(chunk, STREAM_CHUNKS - 1u);
    let normalised = own[step] * factor * norm_weights[in_row];
    if chunk < STREAM_CHUNKS {
        streams[stream_index(token, stream, chunk)] = own[step];
#if !GEMV_INPUT
        out[stream_index(token, stream, chunk)] = normalised;
#endif
    }
#if GEMV_INPUT
    store_input(thread, token, select(STREAMS * STREAM_CHUNKS, in_row, chunk < STREAM_CHUNKS), normalised);
#endif
#end
}
