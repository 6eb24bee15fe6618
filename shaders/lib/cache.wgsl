// Reads the KV cache through a sequence's page table. A head is read in chunks of eight values.
// It is HEAD_BYTES of f16 or, with Q8_0, of signed bytes and then an f16 scale for each 32.

#import halves
#import pages

#buffer read page_tables: array<u32> // [segment][position / PAGE_TOKENS]

#if TOP_BLOCKS
// In sparse attention, `page_tables` holds the lists of lib/sparse.wgsl, and a position is an index in one of them.
struct Tile { start: u32, last: u32 }

fn tile_at(table: u32, start: u32, last: u32) -> Tile {
    return Tile(table + start, table + last);
}

fn head_in(tile: Tile, head: u32, offset: u32) -> u32 {
    let slot = page_tables[min(tile.start + offset, tile.last)];
    return cache_index(slot / PAGE_TOKENS, head, slot);
}
#else
// A run of at most PAGE_TOKENS positions, and the one or two pages that hold it.
struct Tile { start: u32, last: u32, pages: vec2<u32> }

// `table` is where the sequence's page table starts. No position past `last` is looked up.
// Only a window makes a tile cross from one page to the next.
fn tile_at(table: u32, start: u32, last: u32) -> Tile {
    var pages = vec2(page_tables[table + min(start, last) / PAGE_TOKENS]);
#if WINDOW
    pages.y = page_tables[table + min(start + PAGE_TOKENS, last) / PAGE_TOKENS];
#endif
    return Tile(start, last, pages);
}

// The index in the cache of `head` at `offset` positions into the tile, or at its last position.
fn head_in(tile: Tile, head: u32, offset: u32) -> u32 {
    let position = min(tile.start + offset, tile.last);
    let page = select(tile.pages.x, tile.pages.y, position / PAGE_TOKENS > tile.start / PAGE_TOKENS);
    return cache_index(page, head, position);
}
#endif

const CHUNKS = HEAD_SIZE / 8u;

alias Eight = mat2x4<f32>;

#if Q8_0
#buffer read cache: array<vec2<u32>>

fn fetch_cached(head: u32, chunk: u32) -> vec4<u32> {
    let start = head * (HEAD_BYTES / 8u);
    let scales = cache[start + CHUNKS + chunk / 16u];
    let pair = select(scales.x, scales.y, chunk % 16u >= 8u);
    return vec4(cache[start + chunk], pair >> (chunk / 4u % 2u * 16u), 0u);
}

fn widen(raw: vec4<u32>) -> Eight {
    return Eight(unpack4x8snorm(raw.x), unpack4x8snorm(raw.y)) * (127.0 * unpack_halves(raw.z).x);
}
#else
#buffer read cache: array<vec4<u32>>

fn fetch_cached(head: u32, chunk: u32) -> vec4<u32> {
    return cache[head * CHUNKS + chunk];
}

fn widen(raw: vec4<u32>) -> Eight {
    return Eight(
        vec4(unpack2x16float(raw.x), unpack2x16float(raw.y)),
        vec4(unpack2x16float(raw.z), unpack2x16float(raw.w)),
    );
}
#endif
