// Turns a range of each token's mask into a list: its length, then the selected neurons in rising order,
// counted from the start of the range. A thread takes one bit. A second layer of workgroups takes the
// range that follows. With POSTS, the last layer writes the whole mask to host memory instead, as post.wgsl would.

#import threads

#if MASKED
#buffer read mask: array<u32> // [token][mask_pitch / 32]
#param mask_pitch
#endif
#buffer write lists: array<u32> // [token][list_pitch]
#param list_pitch
#param list_start
#param first_neuron
#param neurons
#param next_list_start
#param next_neurons

// The bits of a mask word that lie in the range. The word may lie past its end.
fn selected_in(token: u32, word: u32, range: vec2<u32>) -> u32 {
    let bounds = min(range - min(range, vec2(32u * word)), vec2(32u));
    let below = select((vec2(1u) << (bounds % 32u)) - 1u, vec2(0xffffffffu), bounds == vec2(32u));
#if MASKED
    return mask[token * params.mask_pitch / 32u + min(word, (range.y - 1u) / 32u)] & below.y & ~below.x;
#else
    return below.y & ~below.x;
#endif
}

#if POSTS
#buffer write posted: array<u32> // [token][posted_pitch]
#param posted_pitch
#param first_posted

fn post_mask(token: u32, first: u32, stride: u32) {
    for (var half = first; half < params.mask_pitch / 16u; half += stride) {
        let word = mask[token * params.mask_pitch / 32u + half / 2u];
        posted[token * params.posted_pitch + params.first_posted + half] = (word >> (16u * (half % 2u))) & 0xffffu;
    }
}
#endif

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    let id = thread_id(thread);
    let token = workgroup.y;
#if POSTS
    if workgroup.z + 1u == grid.z {
        post_mask(token, workgroup.x * THREADS + id, grid.x * THREADS);
        return;
    }
#endif
    let lengths = select(vec2(0u, params.neurons), params.neurons + vec2(0u, params.next_neurons), workgroup.z == 1u);
    let range = params.first_neuron + lengths;
    let list_start = token * params.list_pitch + select(params.list_start, params.next_list_start, workgroup.z == 1u);
    let first_word = range.x / 32u + workgroup.x * WORDS;

    // Every workgroup counts the entries before its own: that is quicker than a scan.
    var earlier = 0u;
    for (var word = range.x / 32u + id; word < first_word; word += THREADS) {
        earlier += countOneBits(selected_in(token, word, range));
    }
    var at = 0u;
    var own = 0u;
#unroll step WORDS
    let bits = selected_in(token, first_word + step, range);
    at += select(0u, countOneBits(bits), step < id / 32u);
    own = select(own, bits, step == id / 32u);
#end
    at += countOneBits(own & ((1u << (id % 32u)) - 1u)) + u32(reduce(thread, vec4(f32(earlier)), THREADS, SUM).x);

    let neuron = 32u * first_word + id;
    let selected = (own >> (id % 32u)) & 1u;
    if selected == 1u {
        lists[list_start + 1u + at] = neuron - range.x;
    }
    if neuron + 1u == range.y {
        lists[list_start] = at + selected;
    }
}
