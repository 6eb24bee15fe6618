// Advances each segment's state over its tokens, one after another, and writes what the state holds for each query.
//
// What a head holds for one value depends on no other value. So a TEAM of threads keeps that line of the matrix in its
// registers, in STEPS chunks each, and the state is read and written once however many tokens there are.

#import batch
#import history
#import delta_net
#import state_line
#import threads

#buffer read projected: array<vec4<f32>> // [token][projected_pitch / 4]
#buffer read convolved: array<vec4<f32>> // [token][convolved_pitch / 4]
#buffer write out: array<f32> // [token][VALUE_WIDTH]
#param projected_pitch
#param convolved_pitch

const LINE_CHUNKS = HEAD_CHUNKS;

// One thread's part of a token.
struct Inputs {
    query: array<vec4<f32>, STEPS>,
    key: array<vec4<f32>, STEPS>,
    value: f32,
    decay: f32,
    beta: f32,
}

// Past the end of a head, queries and keys are zero.
fn inputs_of(token: u32, line: u32, member: u32) -> Inputs {
    let head = line / HEAD_SIZE;
    let key_head = key_head_of(head);
    let start = token * params.convolved_pitch / 4u;
    var inputs: Inputs;
#unroll step STEPS
    let chunk = step * TEAM + member;
    let at = start + key_head * HEAD_CHUNKS + min(chunk, HEAD_CHUNKS - 1u);
    inputs.query[step] = select(vec4(0.0), convolved[at], chunk < HEAD_CHUNKS);
    inputs.key[step] = select(vec4(0.0), convolved[at + KEY_WIDTH / 4u], chunk < HEAD_CHUNKS);
#end
    inputs.value = convolved[start + (2u * KEY_WIDTH + line) / 4u][line % 4u];
    let sizes = convolved[start + QKV_WIDTH / 4u + head];
    inputs.decay = sizes.x;
    inputs.beta = sizes.y;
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
        // The output follows from the old state too, so one exchange among the team serves both.
        var products = vec4(0.0);
#unroll step STEPS
        let key = inputs.key[step];
        let query = inputs.query[step];
        products += vec4(dot(held[step], key), dot(held[step], query), dot(key, query), 0.0);
#end
        let sums = reduce(thread, products, TEAM, SUM);
        let update = inputs.beta * (inputs.value - inputs.decay * sums.x);
#unroll step STEPS
        held[step] = inputs.decay * held[step] + update * inputs.key[step];
#end
        if member == 0u {
            out[token * VALUE_WIDTH + line] = inputs.decay * sums.y + update * sums.z;
        }
    }
    if batch.is_tentative != 0u {
        return;
    }
    store_line(first, line, member, held);
    // There are TEAM threads for each value, which is more than there are chunks of channels.
    if id < QKV_WIDTH / 4u {
        remember(segment, id);
    }
}
