fn activate(gate: f32) -> f32 {
#if RELU
    // Not `max`, which would hide a NaN.
    return select(gate, 0.0, gate <= 0.0);
#else
    // WGSL leaves overflow undefined, so the exponent is capped.
    return gate / (1.0 + exp(min(-gate, 80.0)));
#endif
}

// On the bits, so that a NaN counts whatever the compiler assumes.
fn has_fired(activated: f32) -> bool {
    return (bitcast<u32>(activated) << 1u) != 0u;
}
