//! Matrix products, for a few tokens and for many.

mod gemm;

pub(crate) use self::gemm::{NARROW_TOKENS, NARROWEST_TOKENS};
use super::{Epilogue, GRID_LIMIT, Input, Kernels, List, Tokens};
use crate::format::block::{Format, GROUP};
use crate::gpu::{Binding, Call};
use crate::plan::{GEMV_TOKENS, RowLayout};

/// The most threads that share some rows of a GEMV, for more tokens than a thread takes.
const BATCH_TEAM: usize = 32;

/// Packed rows that the GPU can read.
#[derive(Clone)]
pub(crate) struct GpuRows {
    pub place: Binding,
    pub layout: RowLayout,
}

impl GpuRows {
    /// The kernels address rows in chunks of 16 bytes.
    pub(super) fn bind(&self, call: Call) -> Call {
        let call = call.name("FORMAT", &self.layout.format.to_string().to_lowercase());
        let call = call.bind("weights", &self.place).bind("weight_words", &self.place);
        call.param("matrix_start", self.layout.start / 16).param("neuron_stride", self.layout.stride / 16)
    }

    pub(super) fn groups(&self) -> usize {
        self.layout.columns.div_ceil(GROUP)
    }

    /// Every row in turn, or every row and then the one `partner` bytes after it.
    fn bind_all(&self, call: Call, partner: Option<usize>) -> Call {
        let RowLayout { rows, stride, .. } = self.layout;
        let (rows, pair_stride) = if partner.is_some() { (2 * rows, stride) } else { (rows, 2 * stride) };
        let call = self.bind(call).param("rows", rows).param("pair_stride", pair_stride / 16);
        let call = call.param("partner_offset", partner.unwrap_or(stride) / 16);
        Call { weight_bytes: rows * self.layout.row_bytes(), ..call }
    }
}

impl Kernels<'_> {
    /// The dot product of every row with each token's input.
    pub(crate) fn matmul(&self, rows: &GpuRows, input: &Input, epilogue: Epilogue, first_row: usize) -> Call {
        epilogue.apply(self.all_rows(rows, None, input), first_row)
    }

    /// As `matmul`, for gate rows that each have an up row of the same format at `up_start`.
    pub(crate) fn paired_matmul(&self, gate: &GpuRows, up_start: usize, input: &Input, epilogue: Epilogue) -> Call {
        epilogue.apply(self.all_rows(gate, Some(up_start - gate.layout.start), input), 0)
    }

    fn all_rows(&self, rows: &GpuRows, partner: Option<usize>, input: &Input) -> Call {
        let outputs = rows.layout.rows * if partner.is_some() { 2 } else { 1 };
        let call = if self.tokens.is_many() {
            self.gemm(rows, outputs, false)
        } else {
            self.gemv(rows, outputs, GRID_LIMIT, self.tokens).name("ROWS", "strided")
        };
        input.bind(rows.bind_all(call, partner), rows.layout.columns)
    }

    /// The dot products of each token's listed rows. With `fired_only` it skips those whose gate is off.
    pub(super) fn listed_gemv(
        &self,
        rows: &GpuRows,
        list: &List,
        input: &Input,
        epilogue: Epilogue,
        fired_only: bool,
    ) -> Call {
        let call = self.gemv(rows, rows.layout.rows, self.tuning.list_workgroups, Tokens::ONE).name("ROWS", "listed");
        let call = list.bind(rows.bind(call)).flag("LISTED", true).flag("FIRED_ONLY", fired_only);
        epilogue.apply(input.bind(call, rows.layout.columns), 0)
    }

    /// For many tokens, the sum of the rows, each scaled by its value of the input.
    pub(crate) fn transposed_matmul(&self, rows: &GpuRows, input: &Input, epilogue: Epilogue) -> Call {
        let call = rows.bind_all(self.gemm(rows, rows.layout.columns, true), None);
        epilogue.apply(input.bind(call, rows.layout.rows), 0)
    }

    pub(super) fn uses_integers(&self, rows: &GpuRows) -> bool {
        self.tuning.integer_dot && rows.layout.format.is_quantised()
    }

    fn gemv(&self, rows: &GpuRows, outputs: usize, most_workgroups: usize, tokens: Tokens) -> Call {
        let (tuning, format, groups) = (self.tuning, rows.layout.format, rows.groups());
        let is_narrow = format.packed_bytes(256) < Format::Q4_0.packed_bytes(256) * 7 / 8;
        let deepest = if is_narrow { tuning.narrow_dot_depth } else { tuning.dot_depth };
        // About as many bytes in flight, whatever the format.
        let depth = (deepest * Format::Q6_K.packed_bytes(256) / format.packed_bytes(256)).clamp(1, deepest);
        // The team sets the order of a sum, so a few tokens have that of one. More fill the GPU with smaller teams.
        let largest_team = if tokens.most() > GEMV_TOKENS { BATCH_TEAM } else { tuning.dot_team };
        let team = groups.div_ceil(depth).next_power_of_two().clamp(4, largest_team);
        let (team_rows, depth) = if tokens.most() == 1 {
            // The narrowest formats need more rows to keep those bytes in flight.
            (if is_narrow { 4 } else { tuning.dot_rows }, depth)
        } else {
            // More rows share each load of an input. But rows that are decoded to floats fill the registers, and a
            // small team has too few threads for their epilogues.
            (if self.uses_integers(rows) && team >= 2 * GEMV_TOKENS { 4 } else { 2 }, 1)
        };
        let own_tokens = tokens.most().min(GEMV_TOKENS).min(team);
        let steps = groups.div_ceil(team);
        let threads = team.max(tuning.dot_threads);
        let workgroups = outputs.div_ceil(threads / team * team_rows).min(most_workgroups);
        self.decoding(self.call("gemv", threads), format, 16 * threads)
            .flag("INTEGER_DOT", self.uses_integers(rows))
            .number("GROUPS", groups)
            .number("TEAM", team)
            .number("TEAM_ROWS", team_rows)
            .number("DEPTH", steps.div_ceil(steps.div_ceil(depth)))
            .number("TOKENS", own_tokens)
            .number("TOKEN_PAIRS", own_tokens / 2)
            .number("HALVINGS", if own_tokens <= tuning.subgroup_width { own_tokens.ilog2() as usize } else { 0 })
            .flag("SEVERAL_TOKENS", tokens != Tokens::ONE)
            .flag("OUTPUT_ROWS", matches!(tokens, Tokens::Outputs(_)))
            .grid(workgroups, tokens.height(own_tokens))
    }
}
