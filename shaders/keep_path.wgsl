// After a tree of guesses has run, moves the keys and values of the accepted path to the first places of its segment.
// The path ends at the segment's last row. A workgroup has one head, and each thread keeps to its own words of it.

#import batch
#import pages
#import tree

#buffer write cache: array<u32>
#param pool

const HEAD_WORDS = HEAD_BYTES / 4u;

fn first_word(row: u32, head: u32) -> u32 {
    let slot = batch.rows[row].slots[params.pool];
    return cache_index(slot / PAGE_TOKENS, head, slot) * HEAD_WORDS;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let segment = batch.segments[workgroup.y];
    let last = segment.end_row - 1u;
    let mask = batch.rows[last].mask;
    var next_place = segment.first_row;
    for (var row = segment.first_row; row <= last; row++) {
        if is_masked(mask, last - row) {
            continue;
        }
        for (var word = id; word < HEAD_WORDS && row != next_place; word += THREADS) {
            cache[first_word(next_place, workgroup.x) + word] = cache[first_word(row, workgroup.x) + word];
        }
        next_place++;
    }
}
