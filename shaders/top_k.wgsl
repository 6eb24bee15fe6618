// Lists every logit from some bar upwards, in no order, so that the host need not read them all.
// The bar is the LEASTth of the threads' own highest logits, so at least that many reach it.
// A workgroup takes the logits of one output.

#buffer read logits: array<vec4<f32>> // [output][vocabulary / 4, rounded up]
// Entry 0 is the count of listed logits, which passes CAPACITY if there are too many or any logit is not finite.
// The other entries are (token, logit).
#buffer write out: array<array<vec2<u32>, 1u + CAPACITY>> // [output]
#param vocabulary

const LOWEST = -3.4028234e38;

var<private> output: u32;
var<workgroup> highest: array<f32, THREADS>;
var<workgroup> highest_by_four: array<vec4<f32>, THREADS / 4u>;
var<workgroup> bar: f32;
var<workgroup> count: atomic<u32>;

// Loads four logits. Those past the vocabulary are the lowest float.
fn load(chunk: u32) -> vec4<f32> {
    let inside = 4u * chunk + vec4(0u, 1u, 2u, 3u) < vec4(params.vocabulary);
    let chunks = (params.vocabulary + 3u) / 4u;
    return select(vec4(LOWEST), logits[output * chunks + min(chunk, chunks - 1u)], inside);
}

fn list(chunk: u32, least: f32) {
    let values = load(chunk);
    for (var part = 0u; part < 4u && any(values >= vec4(least)); part++) {
        if values[part] >= least && 4u * chunk + part < params.vocabulary {
            let at = atomicAdd(&count, 1u);
            if at < CAPACITY {
                out[output][1u + at] = vec2(4u * chunk + part, bitcast<u32>(values[part]));
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    output = workgroup.y;
    var tops = vec4(LOWEST);
    var sizes = vec4(0u);
    for (var start = id; 4u * start < params.vocabulary; start += 8u * THREADS) {
#unroll step 8
        let values = load(start + step * THREADS);
        tops = max(tops, values);
        sizes = max(sizes, bitcast<vec4<u32>>(values) & vec4(0x7fffffffu));
#end
    }
    let own = max(max(tops.x, tops.y), max(tops.z, tops.w));
    highest[id] = own;
    if id == 0u {
        atomicStore(&count, 0u);
        bar = LOWEST;
    }
    workgroupBarrier();

    if id < THREADS / 4u {
        highest_by_four[id] = vec4(highest[4u * id], highest[4u * id + 1u], highest[4u * id + 2u], highest[4u * id + 3u]);
    }
    workgroupBarrier();
    var ahead = vec4(0u);
    for (var four = 0u; four < THREADS / 4u; four++) {
        let others = highest_by_four[four];
        let earlier = 4u * four + vec4(0u, 1u, 2u, 3u) < vec4(id);
        ahead += vec4<u32>((others > vec4(own)) | ((others == vec4(own)) & earlier));
    }
    if dot(ahead, vec4(1u)) == LEAST - 1u {
        bar = own;
    }
    if any(sizes >= vec4(0x7f800000u)) {
        atomicAdd(&count, CAPACITY + 1u);
    }
    workgroupBarrier();

    let least = bar;
    for (var start = id; 4u * start < params.vocabulary && own >= least; start += 8u * THREADS) {
        var reached = vec4(LOWEST);
#unroll step 8
        reached = max(reached, load(start + step * THREADS));
#end
        // Not unrolled: this code runs once a token, so fetching it costs more than running it.
        for (var step = 0u; step < 8u && any(reached >= vec4(least)); step++) {
            list(start + step * THREADS, least);
        }
    }
    workgroupBarrier();
    if id == 0u {
        out[output][0] = vec2(atomicLoad(&count), 0u);
    }
}
