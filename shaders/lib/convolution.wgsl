// The convolution of each channel of a recurrent layer over the last TAPS tokens.

#import batch
#import recurrent_state

#buffer read projected: array<vec4<f32>> // [token][projected_pitch / 4], which starts with the CHANNELS
#buffer read states: array<vec4<f32>>
#buffer read convolution: array<vec4<f32>> // [TAPS][CHANNELS / 4]
#param projected_pitch

// Four channels of the token that lies `back` positions before this one.
fn earlier(token: u32, back: u32, chunk: u32) -> vec4<f32> {
    let row = batch.rows[token];
    if back <= row.rows_before {
        return projected[(token - back) * params.projected_pitch / 4u + chunk];
    } else if back <= row.position {
        return states[history_start(row.state, row.position - back) + chunk];
    }
    return vec4(0.0);
}

fn convolve(token: u32, chunk: u32) -> vec4<f32> {
    var sums = vec4(0.0);
#unroll tap TAPS
    sums += earlier(token, HISTORY - tap, chunk) * convolution[tap * (CHANNELS / 4u) + chunk];
#end
    return sums;
}

fn projected_value(token: u32, column: u32) -> f32 {
    return projected[(token * params.projected_pitch + column) / 4u][column % 4u];
}

// A GPU's logarithm is coarse near 1, where a series takes its place.
fn softplus(value: f32) -> f32 {
    let small = exp(-abs(value));
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)));
    return max(value, 0.0) + select(log(1.0 + small), series, small < 0.03);
}
