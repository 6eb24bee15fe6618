// Square cooperative matrices of SIDE 8 or 16: f16 factors, f32 sums. Import it first.
//
// With WIDTH_VARIES the driver may make subgroups twice SUBGROUP_WIDTH wide. Each then stands for two of the narrow ones,
// and takes two TURNS at the matrices. The driver knows the width when it compiles, so a turn that is not taken costs no
// registers. naga does not know that the width is uniform, and refuses matrices inside an `if` on it, so kernels leave
// a `loop` in its place.

enable f16;
enable wgpu_cooperative_matrix;

#if SIDE_16
alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sums = coop_mat16x16<f32, C>;
#else
alias Left = coop_mat8x8<f16, A>;
alias Right = coop_mat8x8<f16, B>;
alias Sums = coop_mat8x8<f32, C>;
#endif

// The elements of the arrays that matrices are loaded from and stored to, and how many of them hold four values.
// Metal, whose matrices have a side of 8, takes only pointers to scalars.
#if SIDE_16
alias HalfCell = vec4<f16>;
alias FloatCell = vec4<f32>;
const CELLS = 1u;
#else
alias HalfCell = f16;
alias FloatCell = f32;
const CELLS = 4u;
#endif

struct Member {
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
#if WIDTH_VARIES
    @builtin(subgroup_size) width: u32,
#endif
}

// How many subgroups of SUBGROUP_WIDTH the member's own stands for.
fn turns_of(member: Member) -> u32 {
#if WIDTH_VARIES
    return member.width / SUBGROUP_WIDTH;
#else
    return 1u;
#endif
}
