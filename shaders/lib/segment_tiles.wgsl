// Cuts each segment of the batch into tiles of rows, so that no tile holds rows of two sequences.

#import batch

// The rows of tile `index`, as (first, end). A full tile has `length` of them.
fn tile_rows(index: u32, length: u32) -> vec2<u32> {
    var rows = vec2(0u);
    var tiles_before = 0u;
    for (var at = 0u; at < batch.segment_count && tiles_before <= index; at++) {
        let segment = batch.segments[at];
        let first = segment.first_row + (index - tiles_before) * length;
        rows = vec2(first, min(first + length, segment.end_row));
        tiles_before += (segment.end_row - segment.first_row + length - 1u) / length;
    }
    return rows;
}
