// Several residual streams, and the block's output that has yet to join them. Needs STREAMS, STREAM_CHUNKS and RANK.

#import sigmoid

#buffer write streams: array<vec4<f32>> // [token][STREAMS][STREAM_CHUNKS]
#buffer read block_output: array<vec4<f32>> // [token][STREAM_CHUNKS]
#buffer read low_rank: array<f32> // [token][low_rank_pitch]: RANK values, and then the logit of each stream's gain
#param low_rank_pitch

const STREAM_SIZE = f32(4u * STREAM_CHUNKS);

fn stream_index(token: u32, stream: u32, chunk: u32) -> u32 {
    return (token * STREAMS + stream) * STREAM_CHUNKS + chunk;
}

// Four values of a stream once the block's output has joined it; zero past its end.
fn joined(token: u32, stream: u32, chunk: u32) -> vec4<f32> {
    let within = min(chunk, STREAM_CHUNKS - 1u);
    let gain = 2.0 * sigmoid(vec4(low_rank[token * params.low_rank_pitch + RANK + stream]));
    let values = fma(gain, block_output[token * STREAM_CHUNKS + within], streams[stream_index(token, stream, within)]);
    return select(vec4(0.0), values, chunk < STREAM_CHUNKS);
}
