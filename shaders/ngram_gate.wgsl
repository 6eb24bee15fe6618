// Adds a token's n-gram value to a stream, gated by how well the stream matches its key. It leaves the norm of what it
// added for the convolution. A workgroup has one stream of one token.

#import streams
#import threads

#buffer read projected: array<vec4<f32>> // [token][projected_pitch / 4]: the key of each stream, and then the value
#buffer read norm_weights: array<vec4<f32>> // [key, stream or result][STREAMS][STREAM_CHUNKS]
#buffer write normed: array<vec4<f32>> // [token][STREAMS][STREAM_CHUNKS]
#param projected_pitch
#param epsilon: f32
#param least_score: f32

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let stream = workgroup.x;
    let token = workgroup.y;
    let keys = token * params.projected_pitch / 4u + stream * STREAM_CHUNKS;
    let values = token * params.projected_pitch / 4u + STREAMS * STREAM_CHUNKS;

    // The squares of the key, of the stream and of the value, and the weighted product of the first two.
    var own = vec4(0.0);
    for (var chunk = thread_id(thread); chunk < STREAM_CHUNKS; chunk += THREADS) {
        let key = projected[keys + chunk];
        let query = joined(token, stream, chunk);
        let value = projected[values + chunk];
        let weights = norm_weights[stream_index(0u, stream, chunk)] * norm_weights[stream_index(1u, stream, chunk)];
        own += vec4(dot(key, key), dot(query, query), dot(value, value), dot(key * weights, query));
    }
    let sums = reduce(thread, own, THREADS, SUM);
    let factors = inverseSqrt(sums.xy / STREAM_SIZE + params.epsilon);
    let score = sums.w * factors.x * factors.y * inverseSqrt(STREAM_SIZE);
    // This avoids `max`, which would hide a NaN.
    let size = select(abs(score), params.least_score, abs(score) < params.least_score);
    let gate = sigmoid(vec4(sign(score) * sqrt(size))).x;
    let factor = inverseSqrt(gate * gate * sums.z / STREAM_SIZE + params.epsilon);

    for (var chunk = thread_id(thread); chunk < STREAM_CHUNKS; chunk += THREADS) {
        let gated = gate * projected[values + chunk];
        streams[stream_index(token, stream, chunk)] += gated;
        normed[stream_index(token, stream, chunk)] = gated * factor * norm_weights[stream_index(2u, stream, chunk)];
    }
}
