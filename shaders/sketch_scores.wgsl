// Estimates from its sketch how much each neuron would add. A TEAM of threads shares two neurons.
// src/cpu/sketch.rs is its twin.

#import threads
#import sketch
#import activation

#buffer read records: array<vec4<u32>> // [neuron][RECORD_CHUNKS]
#buffer read rotated: array<Planes> // [token][WIDTH / 32]
#buffer write scores: array<f32> // [token][NEURONS]
#param first_neuron
#param rows

const WORDS = WIDTH / 32u;

fn dot_word(signs: u32, input: Planes) -> f32 {
    let unlike = countOneBits(input.bits ^ vec4(signs));
    return input.step * f32(15 * 32 - i32(dot(unlike, vec4(2u, 4u, 8u, 16u))));
}

fn dot_chunk(signs: vec4<u32>, even: Planes, odd: Planes) -> vec2<f32> {
    return vec2(dot_word(signs.x, even) + dot_word(signs.z, odd), dot_word(signs.y, even) + dot_word(signs.w, odd));
}

fn figures(word: u32) -> vec2<f32> {
    return bitcast<vec2<f32>>(vec2(word << 16u, word & 0xffff0000u));
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let token = workgroup.y;
    let member = thread_id(thread) % TEAM;
    let first_row = 2u * ((workgroup.x * THREADS + thread_id(thread)) / TEAM);
    let starts = min(first_row + vec2(0u, 1u), vec2(params.rows - 1u)) * RECORD_CHUNKS;

    var own = vec4(0.0);
    for (var chunk = member; chunk < SIGN_CHUNKS; chunk += TEAM) {
        let even = rotated[token * WORDS + 2u * chunk];
        var odd = rotated[token * WORDS + min(2u * chunk + 1u, WORDS - 1u)];
        odd.step = select(0.0, odd.step, 2u * chunk + 1u < WORDS);
        own += vec4(dot_chunk(records[starts.x + chunk], even, odd), dot_chunk(records[starts.y + chunk], even, odd));
    }
    let sums = reduce(thread, own, TEAM, SUM);

    if member < 2u && first_row + member < params.rows {
        let words = records[select(starts.x, starts.y, member == 1u) + SIGN_CHUNKS];
        let value = select(sums.xy, sums.zw, member == 1u) * figures(words.x) + figures(words.y);
        let error = figures(words.z);
        let gates = vec2(activate(value.x - error.x), activate(value.x + error.x));
        let ups = vec2(value.y, error.y);
        scores[token * NEURONS + params.first_neuron + first_row + member] = dot(gates, gates) * dot(ups, ups);
    }
}
