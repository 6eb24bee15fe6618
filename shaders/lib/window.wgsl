// A token sees the last WINDOW positions, its own included, or with a WINDOW of 0 all of them.

fn first_visible(position: u32) -> u32 {
#if WINDOW
    return position + 1u - min(position + 1u, WINDOW);
#else
    return 0u;
#endif
}
