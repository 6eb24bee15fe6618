// Readies a token's input for a sketch: centres, scales and rotates it, then rounds it to odd
// multiples of a step. A workgroup takes the columns that are rotated together.

#import sketch

#if HALVES
#buffer read input: array<u32> // [token][input_pitch / 2]
#buffer read input_scales: array<f32> // [token]
#else
#buffer read input: array<f32> // [token][input_pitch]
#endif
#param input_pitch
#buffer read shifts_and_scales: array<f32> // [2][WIDTH]
#buffer write rotated: array<Planes> // [token][WIDTH / 32]

var<workgroup> values: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let token = workgroup.y;
    let column = workgroup.x * THREADS + id;
    let at = token * params.input_pitch + column;
#if HALVES
    let pair = unpack2x16float(input[at / 2u]);
    var value = select(pair.x, pair.y, at % 2u == 1u) * input_scales[token];
#else
    var value = input[at];
#endif
    value = (value - shifts_and_scales[column]) * shifts_and_scales[WIDTH + column];

    for (var distance = 1u; distance < THREADS; distance *= 2u) {
        values[id] = value;
        workgroupBarrier();
        value = values[id ^ distance] + select(value, -value, (id & distance) != 0u);
        workgroupBarrier();
    }
    values[id] = value;
    workgroupBarrier();

    if id % 32u == 0u {
        var largest = 1e-30;
        for (var bit = 0u; bit < 32u; bit++) {
            largest = max(largest, abs(values[id + bit]));
        }
        var planes = vec4(0u);
        for (var bit = 0u; bit < 32u; bit++) {
            let level = u32(clamp(values[id + bit] * (8.0 / largest) + 8.0, 0.0, 15.0));
            planes |= ((vec4(level) >> vec4(0u, 1u, 2u, 3u)) & vec4(1u)) << vec4(bit);
        }
        rotated[(token * WIDTH + column) / 32u] = Planes(planes, largest / 16.0);
    }
}
