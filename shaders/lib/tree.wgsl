// A row in a tree of guesses attends to its ancestors, and not to the other branches that lie before it in the cache.

// Whether a row's `mask` hides the position that lies `back` places before its own. A later position wraps round, and
// is not hidden here.
fn is_masked(mask: vec4<u32>, back: u32) -> bool {
    return back < MAX_TREE_ROWS && ((mask[back / 32u % 4u] >> (back % 32u)) & 1u) != 0u;
}
