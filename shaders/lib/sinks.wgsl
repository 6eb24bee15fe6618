// Attention's sinks: a score for each head, which counts in its softmax but has no value.

#if SINKS
#buffer read sinks: array<f32> // [HEADS]
#endif

// The weight of a head's sink, if it has one, where the score `reference` has a weight of 1.
fn sink_weight(head: u32, reference: f32) -> f32 {
#if SINKS
    return exp(min(sinks[head] - reference, 80.0));
#else
    return 0.0;
#endif
}
