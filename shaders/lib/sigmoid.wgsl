// WGSL leaves overflow undefined, so the exponent is capped. This avoids `min`, which would hide a NaN.
fn sigmoid(values: vec4<f32>) -> vec4<f32> {
    return 1.0 / (1.0 + exp(select(-values, vec4(80.0), values < vec4(-80.0))));
}
