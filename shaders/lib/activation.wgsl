#import firing

// This avoids `max`, which would hide a NaN.
fn relu(value: f32) -> f32 {
    return select(value, 0.0, value <= 0.0);
}

#if CLAMPED_SILU
#param activation_alpha: f32
#param activation_limit: f32

// This avoids `min`, which would hide a NaN.
fn below_limit(value: f32) -> f32 {
    return select(value, params.activation_limit, value > params.activation_limit);
}
#endif

// WGSL leaves overflow undefined, so the exponents are capped.
fn times_sigmoid(value: f32, logit: f32) -> f32 {
    return value / (1.0 + exp(min(-logit, 80.0)));
}

fn activate(gate: f32) -> f32 {
#if RELU
    return relu(gate);
#endif
#if RELU_SQUARED
    return relu(gate) * relu(gate);
#endif
#if PLAIN_SILU
    return times_sigmoid(gate, gate);
#endif
#if CLAMPED_SILU
    return times_sigmoid(below_limit(gate), params.activation_alpha * below_limit(gate));
#endif
#if GELU
    // The series of src/model/activation.rs.
    let size = min(abs(gate), 12.0);
    let t = 1.0 / (1.0 + 0.2316419 * size);
    let series = (((0.5307027 * t - 0.726576) * t + 0.7107069) * t - 0.14224837) * t + 0.1274148;
    return relu(gate) - size * t * series * exp(-0.5 * size * size);
#endif
#if GELU_TANH
    // The coefficients of src/model/activation.rs.
    let held = clamp(gate, -12.0, 12.0);
    return select(times_sigmoid(gate, held * (1.5957692 + 0.071354814 * held * held)), 0.0, gate < -12.0);
#endif
}

// What the activated gate is multiplied by.
fn up_factor(up: f32) -> f32 {
#if RELU_ON_UP
    return relu(up);
#else
#if CLAMPED_SILU
    return 1.0 - below_limit(-below_limit(up));
#else
    return up;
#endif
#endif
}
