// What changes from one forward pass to the next. It sits in a buffer so that commands can be
// encoded before it is known.

struct Row {
    slots: vec2<u32>, // where its keys and values go in each pool: page * PAGE_TOKENS + offset
    position: u32, // in the cache; in a tree it counts the rows of other branches too
    page_table: u32, // where its sequence's page table starts
    threshold: f32, // the least predictor score that selects a neuron
    ignores_sketch: u32, // not 0 in a prompt or an exact run
    state: u32, // the page that holds its sequence's recurrent state
    rows_before: u32, // in its segment
    mask: vec4<u32>, // bit k is set if it does not attend to the position k before its own
}

// Neighbouring rows of one sequence.
struct Segment {
    @align(16) first_row: u32,
    end_row: u32,
}

struct Batch {
    tokens: u32, // how many rows are in use
    segment_count: u32,
    output_count: u32,
    is_tentative: u32, // not 0 if recurrent states must stay as they are
    outputs: array<vec4<u32>, MAX_SEGMENTS / 4u>, // the rows whose logits are wanted
    segments: array<Segment, MAX_SEGMENTS>,
    rows: array<Row, MAX_ROWS>,
}

#if LONG_BATCH
#buffer read batch: Batch
#else
#buffer uniform batch: Batch
#endif
