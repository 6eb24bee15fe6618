// Whether an activated gate is not zero. It tests the bits, so that a NaN counts whatever the compiler assumes.
fn has_fired(activated: f32) -> bool {
    return (bitcast<u32>(activated) << 1u) != 0u;
}
