// One lane's part of a list of neurons. A list is its length, then its entries.

#buffer read lists: array<u32>
#param list_start
// The lane's entries, cut as `Parts` in src/plan/lanes.rs cuts them.
#param share_begin
#param share_end
#param share_lead
// Chunks from one neuron's rows to the next one's, and to this matrix's row within a neuron.
#param neuron_stride
#param matrix_start

fn entries_before(part: u32) -> u32 {
    let length = lists[params.list_start];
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
#if GATHERED
    // The staged lane has already laid the listed neurons side by side.
    return entry;
#else
    return lists[params.list_start + 1u + first_entry() + entry];
#endif
}

fn entry_row(entry: u32) -> u32 {
    return entry_neuron(entry) * params.neuron_stride + params.matrix_start;
}
