// Adds up the streams' norms, each times the sigmoid of its gate. With GEMV_INPUT the sum becomes a product's input at
// once. With CLEARS it also empties the block's output, which has joined the streams.

#import sigmoid
#import threads

#buffer read normed: array<vec4<f32>> // [token][normed_pitch / 4]
#buffer read gates: array<vec4<f32>> // [token][gate_pitch / 4]
#param normed_pitch
#param gate_pitch
#if CLEARS
#buffer write block_output: array<vec4<f32>> // [token][STREAM_CHUNKS]
#endif
#if GEMV_INPUT
#import store_input
#else
#buffer write out: array<vec4<f32>> // [token][STREAM_CHUNKS]
#endif

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let chunk = workgroup.x * THREADS + thread_id(thread);
    let token = workgroup.y;
    var total = vec4(0.0);
#unroll stream STREAMS
    let in_row = stream * STREAM_CHUNKS + min(chunk, STREAM_CHUNKS - 1u);
    let gate = sigmoid(gates[token * params.gate_pitch / 4u + in_row]);
    total = fma(normed[token * params.normed_pitch / 4u + in_row], gate, total);
#end
    if chunk < STREAM_CHUNKS {
#if CLEARS
        block_output[token * STREAM_CHUNKS + chunk] = vec4(0.0);
#endif
#if !GEMV_INPUT
        out[token * STREAM_CHUNKS + chunk] = total;
#endif
    }
#if GEMV_INPUT
    store_input(thread, token, chunk, total);
#endif
}
