// Finds a sequence's positions in the cache.

#import batch

#buffer read page_tables: array<u32> // [segment][position / PAGE_TOKENS]

// The slot of a `position` in the sequence of a `row`: page * PAGE_TOKENS + offset.
fn slot_of(row: Row, position: u32) -> u32 {
    return page_tables[row.page_table + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
}
