// Turns a range of the mask into a list: its length, then the selected neurons in rising order,
// counted from the start of the range. A second workgroup takes the range that follows.

#if MASKED
#buffer read mask: array<u32>
#endif
#buffer write lists: array<u32>
#param list_start
#param first_neuron
#param neurons
#param next_list_start
#param next_neurons

var<workgroup> counts: array<u32, THREADS>;

// The bits of a mask word that lie in the range.
fn selected_in(word: u32, range: vec2<u32>) -> u32 {
    let before = range.x - min(range.x, 32u * word);
    let kept = min(range.y - 32u * word, 32u);
    let in_range = (0xffffffffu << before) & (0xffffffffu >> (32u - kept));
#if MASKED
    return mask[word] & in_range;
#else
    return in_range;
#endif
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let lengths = select(vec2(0u, params.neurons), params.neurons + vec2(0u, params.next_neurons), workgroup.x == 1u);
    let range = params.first_neuron + lengths;
    let list_start = select(params.list_start, params.next_list_start, workgroup.x == 1u);
    let first_word = range.x / 32u;
    let end_word = (range.y + 31u) / 32u;
    let span = (end_word - first_word + THREADS - 1u) / THREADS;
    let begin = first_word + id * span;
    let end = min(begin + span, end_word);

    var own = 0u;
    for (var word = begin; word < end; word++) {
        own += countOneBits(selected_in(word, range));
    }

    var through_own = own;
    for (var distance = 1u; distance < THREADS; distance *= 2u) {
        counts[id] = through_own;
        workgroupBarrier();
        if id >= distance {
            through_own += counts[id - distance];
        }
        workgroupBarrier();
    }

    if id == THREADS - 1u {
        lists[list_start] = through_own;
    }
    var at = list_start + 1u + through_own - own;
    for (var word = begin; word < end; word++) {
        for (var bits = selected_in(word, range); bits != 0u; bits &= bits - 1u) {
            lists[at] = 32u * word + firstTrailingBit(bits) - range.x;
            at++;
        }
    }
}
