// One lane's part of a token's list of neurons. A list is its length, then its entries.

#buffer read lists: array<u32>
#param first_token
// The words to the first token's list, and from one token's to the next one's.
#param list_start
#param list_pitch
// The lane's entries, cut as `Parts` in src/plan/lanes.rs cuts them.
#param share_begin
#param share_end
#param share_lead
// Chunks from one neuron's rows to the next one's, and to this matrix's row within a neuron.
#param neuron_stride
#param matrix_start

var<private> own_token: u32;
var<private> own_list: u32;

// Turns to the list of the call's token `index`, and returns that token's row in the batch.
fn take_list(index: u32) -> u32 {
    own_list = params.list_start + index * params.list_pitch;
    own_token = params.first_token + index;
    return own_token;
}

fn entries_before(part: u32) -> u32 {
    let length = lists[own_list];
    let lead = min(params.share_lead, length / 2u);
    return select(lead + (length - lead) * part / WHOLE_SHARE, 0u, part == 0u);
}

fn first_entry() -> u32 {
    return entries_before(params.share_begin);
}

fn entry_count() -> u32 {
    return entries_before(params.share_end) - first_entry();
}

fn entry_neuron(entry: u32) -> u32 {
#if STAGED
    // The staged lane has already laid the listed neurons side by side.
    return entry;
#else
    return lists[own_list + 1u + first_entry() + entry];
#endif
}

#if COMMON
// The chunks of `common_neurons` that hold the places: see gather_common.wgsl.
#param place_chunks
#endif

fn neuron_row(neuron: u32) -> u32 {
#if COMMON
    let place = common_neurons[neuron / 4u][neuron % 4u];
    if place != ABSENT {
        return COMMON_START + params.place_chunks + place * params.neuron_stride + params.matrix_start;
    }
#endif
    return neuron * params.neuron_stride + params.matrix_start;
}

fn entry_row(entry: u32) -> u32 {
    return neuron_row(entry_neuron(entry));
}

// Whether a row is read from where it lies, and not from a copy that was made for several tokens.
fn is_read_in_place(row: u32) -> bool {
#if COMMON
    return row < COMMON_START;
#else
    return true;
#endif
}
