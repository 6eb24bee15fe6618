// One lane's part of a list of neurons. A list is its length, then its entries.

#buffer read lists: array<u32>
#param list_start
// The lane takes the entries from `share_begin` to `share_end`, in parts of WHOLE_SHARE.
#param share_begin
#param share_end
// Chunks from one neuron's rows to the next one's, and to this matrix's row within a neuron.
#param neuron_stride
#param matrix_start

fn first_entry() -> u32 {
    return lists[params.list_start] * params.share_begin / WHOLE_SHARE;
}

fn entry_count() -> u32 {
    return lists[params.list_start] * params.share_end / WHOLE_SHARE - first_entry();
}

fn entry_row(entry: u32) -> u32 {
#if GATHERED
    // The staged lane has already laid the listed neurons side by side.
    let neuron = entry;
#else
    let neuron = lists[params.list_start + 1u + first_entry() + entry];
#endif
    return neuron * params.neuron_stride + params.matrix_start;
}
