// Readies each token for `gemv`: as planes of floats, and as groups of 32 signed bytes. With OUTPUT_ROWS,
// the tokens are the batch's outputs.
// The host and the sketches read the floats in their own order. With FLOATS_ONLY, nothing else is written.
// The values come from a row of floats or, with MERGE, from the splits of attention.
// With POSTS, they also go to host memory, as in post.wgsl.

#import batch
#import store_input
#import threads

#if MERGE
#import sinks
#import splits
#if OUTPUT_GATE
#import output_gate
#endif

#buffer read split_outputs: array<vec4<f32>> // [token][HEADS][SPLITS][VALUE_SIZE / 4]
#buffer read split_weights: array<vec2<f32>> // [token][HEADS][SPLITS] of (top score, sum of weights)

fn values_of(thread: Thread, token: u32, chunk: u32) -> vec4<f32> {
    let position = attending_row(token).position;
    let splits = (visible_length(position) + split_span(position) - 1u) / split_span(position);
    let first = (token * HEADS + chunk / (VALUE_SIZE / 4u)) * SPLITS;
    var top = -3e38;
    var weight = 0.0;
    var total = vec4(0.0);
    // Four splits at a time, so that their loads overlap.
    for (var start = 0u; start < splits; start += 4u) {
#unroll step 4
        let split = first + min(start + step, splits - 1u);
        let own = split_weights[split];
        let output = split_outputs[split * (VALUE_SIZE / 4u) + chunk % (VALUE_SIZE / 4u)];
        let new_top = max(top, own.x);
        let kept = exp(top - new_top);
        let added = select(0.0, exp(own.x - new_top), start + step < splits);
        weight = weight * kept + own.y * added;
        total = total * kept + output * added;
        top = new_top;
#end
    }
    weight += sink_weight(chunk / (VALUE_SIZE / 4u), top);
#if OUTPUT_GATE
    return total / weight * output_gate(token, chunk);
#else
    return total / weight;
#endif
}
#else
#import source

fn values_of(thread: Thread, index: u32, chunk: u32) -> vec4<f32> {
#if OUTPUT_ROWS
    let token = batch.outputs[index / 4u][index % 4u];
#else
    let token = index;
#endif
#if LAYER_NORM
    measure_row(thread, token);
#endif
    let values = weighted(load_source(token, chunk), chunk);
#if RMS_NORM
    // Every workgroup sums the whole row: that is quicker than a second dispatch.
    var squares = vec4(0.0);
#unroll step ROW_STEPS
    let others = load_source(token, step * THREADS + thread_id(thread));
    squares += others * others;
#end
    return values * norm_factor(reduce(thread, vec4(dot(squares, vec4(1.0))), THREADS, SUM).x);
#else
    return values;
#endif
}
#endif

#if POSTS
#buffer write posted: array<vec4<u32>> // [token][posted_pitch / 4]
#param posted_pitch
#endif

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let chunk = workgroup.x * THREADS + thread_id(thread);
    let token = workgroup.y;
    let values = values_of(thread, token, min(chunk, 8u * params.groups - 1u));
#if POSTS
    if chunk < params.columns / 4u {
        posted[token * params.posted_pitch / 4u + chunk] = min(bitcast<vec4<u32>>(values), vec4(EMPTY - 1u));
    }
#endif
#if FLOATS_ONLY
    if chunk < params.input_pitch / 4u {
        input[token * params.input_pitch / 4u + chunk] = values;
    }
#else
    store_input(thread, token, chunk, values);
#endif
}
