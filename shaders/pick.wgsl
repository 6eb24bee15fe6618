// Writes a token's mask: the neurons that always run and, of the others, those with the highest
// scores. Without SCORED it keeps the classifier's choice of the others.

#import batch

#buffer read choices: array<vec2<u32>> // [layer] of (neurons that always run, others to pick)
#buffer write mask: array<u32> // [token][NEURONS / 32]
#param layer

#if SCORED
#buffer read scores: array<u32> // [token][NEURONS], f32

const BINS = 1u << DIGIT_BITS;
const OWN_BINS = BINS / THREADS;

var<workgroup> bins: array<atomic<u32>, BINS>;
var<workgroup> totals: array<u32, THREADS>;
var<workgroup> found: vec2<u32>;

// The top two digits of a score's size. A NaN comes first.
fn key(token: u32, neuron: u32) -> u32 {
    return (scores[token * NEURONS + neuron] << 1u) >> (32u - 2u * DIGIT_BITS);
}

// Among the keys that start with `prefix`: the next digit of the `rank`th highest, and its rank within that digit.
fn next_digit(id: u32, token: u32, first: u32, shift: u32, prefix: u32, rank: u32) -> vec2<u32> {
    for (var bin = id; bin < BINS; bin += THREADS) {
        atomicStore(&bins[bin], 0u);
    }
    workgroupBarrier();
    for (var neuron = first + id; neuron < NEURONS; neuron += THREADS) {
        let digits = key(token, neuron) >> shift;
        if digits / BINS == prefix {
            atomicAdd(&bins[digits % BINS], 1u);
        }
    }
    workgroupBarrier();
    var total = 0u;
    for (var bin = 0u; bin < OWN_BINS; bin++) {
        total += atomicLoad(&bins[id * OWN_BINS + bin]);
    }
    totals[id] = total;
    workgroupBarrier();
    var above = 0u;
    for (var other = id + 1u; other < THREADS; other++) {
        above += totals[other];
    }
    for (var step = 1u; step <= OWN_BINS; step++) {
        let bin = (id + 1u) * OWN_BINS - step;
        let count = atomicLoad(&bins[bin]);
        if above < rank && rank <= above + count {
            found = vec2(bin, rank - above);
        }
        above += count;
    }
    workgroupBarrier();
    return found;
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) id: u32, @builtin(workgroup_id) workgroup: vec3<u32>) {
    let token = workgroup.y;
    let choice = choices[params.layer];
#if SCORED
    let high = next_digit(id, token, choice.x, DIGIT_BITS, 0u, choice.y);
    let low = next_digit(id, token, choice.x, 0u, high.x, high.y);
    let least = select(high.x * BINS + low.x, BINS * BINS, choice.y == 0u);
    let always = select(choice.x, NEURONS, batch.ignores_sketch != 0u);
#else
    let always = choice.x;
#endif
    for (var word = id; word < NEURONS / 32u; word += THREADS) {
        let at = token * (NEURONS / 32u) + word;
        var bits = 0u;
        for (var bit = 0u; bit < 32u; bit++) {
            let neuron = 32u * word + bit;
#if SCORED
            let picked = key(token, neuron) >= least;
#else
            let picked = ((mask[at] >> bit) & 1u) != 0u;
#endif
            bits |= u32(neuron < always || picked) << bit;
        }
        mask[at] = bits;
    }
}
