// Advances each segment's state over its tokens, one after another, and writes what C reads of it, plus D times x.
//
// What a head holds for one value of x depends on no other. So a TEAM of threads keeps that line of the matrix in its
// registers, in STEPS chunks each, and the state is read and written once however many tokens there are.

#import batch
#import history
#import mamba
#import state_line
#import threads

#buffer read projected: array<vec4<f32>> // [token][projected_pitch / 4]
#buffer read convolved: array<vec4<f32>> // [token][convolved_pitch / 4]
#buffer write out: array<f32> // [token][INNER_WIDTH]
#param projected_pitch
#param convolved_pitch

const LINE_CHUNKS = STATE_CHUNKS;

// One thread's part of a token.
struct Inputs {
    b: array<vec4<f32>, STEPS>,
    c: array<vec4<f32>, STEPS>,
    x: f32,
    sizes: vec4<f32>, // (decay, step, D, 0)
}

// Past the end of a line, B and C are zero.
fn inputs_of(token: u32, line: u32, member: u32) -> Inputs {
    let head = line / HEAD_SIZE;
    let start = token * params.convolved_pitch / 4u;
    let first_b = start + INNER_WIDTH / 4u + head / (HEADS / GROUP_COUNT) * STATE_CHUNKS;
    var inputs: Inputs;
#unroll step STEPS
    let chunk = step * TEAM + member;
    let at = first_b + min(chunk, STATE_CHUNKS - 1u);
    inputs.b[step] = select(vec4(0.0), convolved[at], chunk < STATE_CHUNKS);
    inputs.c[step] = select(vec4(0.0), convolved[at + GROUP_COUNT * STATE_CHUNKS], chunk < STATE_CHUNKS);
#end
    inputs.x = convolved[start + line / 4u][line % 4u];
    inputs.sizes = convolved[start + CHANNELS / 4u + head];
    return inputs;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let id = workgroup.x * THREADS + thread_id(thread);
    let line = id / TEAM;
    let member = id % TEAM;
    let segment = batch.segments[workgroup.y];
    let first = batch.rows[segment.first_row];

    var held = load_line(first, line, member);
    var next = inputs_of(segment.first_row, line, member);
    for (var token = segment.first_row; token < segment.end_row; token++) {
        // Loaded a token ahead, to arrive while this one is computed.
        let inputs = next;
        next = inputs_of(min(token + 1u, segment.end_row - 1u), line, member);
        var product = 0.0;
#unroll step STEPS
        held[step] = inputs.sizes.x * held[step] + inputs.sizes.y * inputs.x * inputs.b[step];
        product += dot(held[step], inputs.c[step]);
#end
        let sum = reduce(thread, vec4(product, 0.0, 0.0, 0.0), TEAM, SUM).x;
        if member == 0u {
            out[token * INNER_WIDTH + line] = sum + inputs.sizes.z * inputs.x;
        }
    }
    if batch.is_tentative != 0u {
        return;
    }
    store_line(first, line, member, held);
    for (var chunk = id; chunk < CHANNELS / 4u; chunk += INNER_WIDTH * TEAM) {
        remember(segment, chunk);
    }
}
