//! Chooses the kernel and the tile of dense attention for many tokens.

use super::{Attention, FULL_WORKGROUP, Kernels};
use crate::gpu::Call;
use crate::gpu::extent::Height;
use crate::model::{AttentionSpec, KvSource};
use crate::plan::PAGE_TOKENS;

/// The most queries in a workgroup of `attention_tiled`. Their weights for a page fill the baseline's workgroup memory.
const MOST_TILED_ROWS: usize = 64;
/// The values in a slice of a query or a key there.
const SLICE: usize = 32;

impl Kernels<'_> {
    pub(super) fn attend_to_prompt(&self, attention: &Attention) -> Call {
        let call = self.attend_cooperatively(attention.spec).unwrap_or_else(|| self.attend_in_tiles(attention.spec));
        attention.bind(call).bind("out", &attention.attended).labelled("attention")
    }

    fn attend_in_tiles(&self, spec: AttentionSpec) -> Call {
        let (across, thread_rows, thread_chunks) = match spec.value_size() {
            ..=64 => (8, 4, 1),
            ..=128 => (16, 8, 1),
            ..=256 => (32, 8, 1),
            _ => (64, 8, 1),
        };
        let rows = MOST_TILED_ROWS.min(FULL_WORKGROUP / across * thread_rows);
        let threads = rows / thread_rows * across;
        let heads_together = rows.min(1 << (spec.heads / spec.kv_heads).trailing_zeros());
        self.call("attention_tiled", threads)
            .number("ROWS", rows)
            .number("HEADS_TOGETHER", heads_together)
            .number("ACROSS", across)
            .number("THREAD_ROWS", thread_rows)
            .number("THREAD_QUADS", thread_rows / 4)
            .number("THREAD_KEYS", PAGE_TOKENS / across)
            .number("THREAD_CHUNKS", thread_chunks)
            .number("POSITIONS_AHEAD", 4 / thread_chunks)
            .number("QUERY_LOADS", rows * SLICE / 4 / threads)
            .number("KEY_LOADS", PAGE_TOKENS * SLICE / 8 / threads)
            .grid(spec.heads / heads_together, Height::PerTile(rows / heads_together))
    }

    /// `None` if the device's matrices do not suit the heads.
    fn attend_cooperatively(&self, spec: AttentionSpec) -> Option<Call> {
        let (side, width) = (self.tuning.matrix_side, self.tuning.subgroup_width);
        let head_size = spec.head_size;
        // Subgroups come in pairs where one may stand for two. Their queries stay in workgroup memory, which bounds a head.
        let shares = match (self.tuning.may_double_width, head_size) {
            (false, ..=256) => 1,
            (true, ..=128) => 2,
            (false, _) | (true, ..=256) => 4,
            (true, _) => return None,
        };
        let (is_wide, row_lanes) = (shares == 4, (shares * width).checked_div(side)?);
        let (row_groups, key_parts) = if is_wide { (2, 2) } else { (4, 1) };
        let threads = row_groups * shares * width;
        let divides = head_size.is_multiple_of(key_parts * side) && spec.value_size().is_multiple_of(shares * side);
        (self.tuning.matrix_attention && divides && (1..=side / 2).contains(&row_lanes)).then(|| {
            self.cooperative("attention_cooperative", threads)
                .flag("WIDE", is_wide)
                .flag("KEYS_AS_VALUES", matches!(spec.kv_source, KvSource::Keys { .. }))
                .number("ROW_GROUPS", row_groups)
                .number("SHARES", shares)
                .number("POSITION_PARTS", if shares == 1 { 2 } else { 1 })
                .number("KEY_SLICES", head_size / side / key_parts)
                .number("VALUE_SLICES", spec.value_size() / side / shares)
                .number("CACHE_LOADS", (2 * side * head_size / 8).div_ceil(threads))
                .number("SCORE_STEPS", side / 2 / row_lanes)
                .grid(spec.heads, Height::PerTile(row_groups * side))
        })
    }
}
