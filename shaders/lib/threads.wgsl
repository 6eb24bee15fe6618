// Thread numbers, and reductions that hold at any subgroup width and without subgroups.
// Needs THREADS, a power of two, and LEAST_WIDTH: no subgroup is narrower, and 0 uses none.

#if LEAST_WIDTH
struct Thread {
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) width: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

// Threads are numbered by subgroup, since nothing promises that local ids fill subgroups in order.
fn thread_id(thread: Thread) -> u32 {
    return thread.subgroup * thread.width + thread.lane;
}

// How many of `count` neighbouring threads can exchange values without workgroup memory.
fn reach(thread: Thread, count: u32) -> u32 {
    return select(min(thread.width, count), count, count <= LEAST_WIDTH);
}

fn exchange(value: vec4<f32>, distance: u32) -> vec4<f32> {
    return subgroupShuffleXor(value, distance);
}
#else
struct Thread { @builtin(local_invocation_index) index: u32 }

fn thread_id(thread: Thread) -> u32 {
    return thread.index;
}

fn reach(thread: Thread, count: u32) -> u32 {
    return 1u;
}

fn exchange(value: vec4<f32>, distance: u32) -> vec4<f32> {
    return value;
}
#endif

const SUM = vec4(false);
const MAX = vec4(true);

fn combine(a: vec4<f32>, b: vec4<f32>, kind: vec4<bool>) -> vec4<f32> {
    return select(a + b, max(a, b), kind);
}

var<workgroup> reduced: array<vec4<f32>, THREADS>;

// As `reduce`, among only the threads that are a multiple of `apart` from each other. That is 1, or at most LEAST_WIDTH.
fn reduce_apart(thread: Thread, value: vec4<f32>, count: u32, apart: u32, kind: vec4<bool>) -> vec4<f32> {
    let id = thread_id(thread);
    var near = value;
#unroll level 7
    if apart <= (1u << level) && (1u << level) < reach(thread, count) {
        near = combine(near, exchange(near, 1u << level), kind);
    }
#end
    if count <= LEAST_WIDTH {
        return near;
    }
    workgroupBarrier();
    reduced[id] = near;
    workgroupBarrier();
    let first = id / count * count + id % apart;
    var total = reduced[first];
    for (var other = reach(thread, count); other < count; other += reach(thread, count)) {
        total = combine(total, reduced[first + other], kind);
    }
    return total;
}

// Combines the values of each aligned run of `count` threads, and gives the result to all of them.
// Every thread of the workgroup must call it.
fn reduce(thread: Thread, value: vec4<f32>, count: u32, kind: vec4<bool>) -> vec4<f32> {
    return reduce_apart(thread, value, count, 1u, kind);
}
