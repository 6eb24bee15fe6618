// Convolves each channel of the n-grams' gated values over TAPS tokens that are DILATION apart, applies SiLU, and adds the
// result to the streams. With REMEMBERS it does only what must follow that: it keeps each segment's last inputs.
// A thread has four channels of one token, or with REMEMBERS of one segment.

#import batch
#import sigmoid

#buffer read normed: array<vec4<f32>> // [token][CHUNKS]
#buffer write histories: array<vec4<f32>> // [state][position % PLACES][CHUNKS]
#if !REMEMBERS
#buffer read convolution: array<vec4<f32>> // [TAPS][CHUNKS]
#buffer write streams: array<vec4<f32>> // [token][CHUNKS]
#endif

const REACH = (TAPS - 1u) * DILATION;

fn history_index(state: u32, position: u32, chunk: u32) -> u32 {
    return (state * PLACES + position % PLACES) * CHUNKS + chunk;
}

// Four channels of the token that lies `back` positions before this one.
fn earlier(token: u32, back: u32, chunk: u32) -> vec4<f32> {
    let row = batch.rows[token];
    if back <= row.rows_before {
        return normed[(token - back) * CHUNKS + chunk];
    } else if back <= row.position {
        return histories[history_index(row.state, row.position - back, chunk)];
    }
    return vec4(0.0);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let chunk = id.x;
    if chunk >= CHUNKS {
        return;
    }
#if REMEMBERS
    let segment = batch.segments[id.y];
    for (var token = segment.end_row - min(PLACES, segment.end_row - segment.first_row); token < segment.end_row; token++) {
        let row = batch.rows[token];
        histories[history_index(row.state, row.position, chunk)] = normed[token * CHUNKS + chunk];
    }
#else
    var sums = vec4(0.0);
#unroll tap TAPS
    sums = fma(earlier(id.y, REACH - tap * DILATION, chunk), convolution[tap * CHUNKS + chunk], sums);
#end
    streams[id.y * CHUNKS + chunk] += sums * sigmoid(sums);
#endif
}
