// One line of a recurrent state, of LINE_CHUNKS, which a TEAM of threads holds in registers. `member` counts those threads.

#import batch

#buffer write states: array<vec4<f32>>

alias HeldLine = array<vec4<f32>, STEPS>;

// The line of the sequence whose `first` row this is. A sequence starts from zero.
fn load_line(first: Row, line: u32, member: u32) -> HeldLine {
    var held: HeldLine;
#unroll step STEPS
    if first.position > 0u && step * TEAM + member < LINE_CHUNKS {
        held[step] = states[state_start(first.state) + line * LINE_CHUNKS + step * TEAM + member];
    }
#end
    return held;
}

fn store_line(first: Row, line: u32, member: u32, held: HeldLine) {
#unroll step STEPS
    if step * TEAM + member < LINE_CHUNKS {
        states[state_start(first.state) + line * LINE_CHUNKS + step * TEAM + member] = held[step];
    }
#end
}
