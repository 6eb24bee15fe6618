// A layer's table in each token's row of rotations.

#buffer read rotations: array<vec2<f32>> // [token][rotation_pitch] of (cos, sin), from first_rotation on
#param rotation_pitch
#param first_rotation

fn rotation(token: u32, pair: u32) -> vec2<f32> {
    return rotations[token * params.rotation_pitch + params.first_rotation + pair];
}

fn turned(values: vec2<f32>, turn: vec2<f32>) -> vec2<f32> {
    return vec2(values.x * turn.x - values.y * turn.y, values.x * turn.y + values.y * turn.x);
}

fn rotate(token: u32, pair: u32, values: vec2<f32>) -> vec2<f32> {
    return turned(values, rotation(token, pair));
}
