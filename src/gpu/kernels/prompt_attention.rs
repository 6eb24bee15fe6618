//! Chooses the kernel and the tile of dense attention for many tokens.

use super::{Attention, Kernels};
use crate::gpu::Call;
use crate::gpu::extent::Height;
use crate::model::{AttentionSpec, KvSource};
use crate::plan::PAGE_TOKENS;

/// The queries in a workgroup of `attention_tiled`, and those of each thread.
const TILED_ROWS: usize = 32;
const THREAD_ROWS: usize = 4;
/// The values in a slice of a query or a key there.
const SLICE: usize = 32;

impl Kernels<'_> {
    pub(super) fn attend_to_prompt(&self, attention: &Attention) -> Call {
        let call = self.attend_cooperatively(attention.spec).unwrap_or_else(|| self.attend_in_tiles(attention.spec));
        attention.bind(call).bind("out", &attention.attended).labelled("attention")
    }

    fn attend_in_tiles(&self, spec: AttentionSpec) -> Call {
        let (across, thread_chunks) = match spec.value_size() {
            ..=64 => (8, 1),
            65..=128 => (16, 1),
            129..=256 => (16, 2),
            _ => (32, 2),
        };
        let threads = TILED_ROWS / THREAD_ROWS * across;
        let heads_together = TILED_ROWS.min(1 << (spec.heads / spec.kv_heads).trailing_zeros());
        self.call("attention_tiled", threads)
            .number("ROWS", TILED_ROWS)
            .number("HEADS_TOGETHER", heads_together)
            .number("ACROSS", across)
            .number("THREAD_KEYS", PAGE_TOKENS / across)
            .number("THREAD_CHUNKS", thread_chunks)
            .number("POSITIONS_AHEAD", 8 / thread_chunks)
            .number("QUERY_LOADS", TILED_ROWS * SLICE / 4 / threads)
            .number("KEY_LOADS", PAGE_TOKENS * SLICE / 8 / threads)
            .grid(spec.heads / heads_together, Height::PerTile(TILED_ROWS / heads_together))
    }

    /// `None` if the device's matrices do not suit the heads.
    fn attend_cooperatively(&self, spec: AttentionSpec) -> Option<Call> {
        let (side, width) = (self.tuning.matrix_side, self.tuning.subgroup_width);
        let (head_size, may_double) = (spec.head_size, self.tuning.may_double_width);
        // The subgroups that may share some tokens, best first. They come in pairs where one may stand for two, and
        // there the queries stay in workgroup memory, which bounds a head.
        let choices: &[usize] = match (may_double, head_size) {
            _ if !self.tuning.attends_on_matrices() => &[],
            (false, ..=256) => &[2, 1],
            (true, ..=128) => &[2],
            (false, _) | (true, ..=256) => &[4],
            (true, _) => &[],
        };
        choices.iter().find_map(|&shares| {
            let (is_wide, row_lanes) = (shares == 4, shares * width / side);
            let (row_groups, key_parts) = if is_wide { (2, 2) } else { (4, 1) };
            let threads = row_groups * shares * width;
            let divides = head_size.is_multiple_of(key_parts * side) && spec.value_size().is_multiple_of(shares * side);
            if !divides || !(1..=side / 2).contains(&row_lanes) {
                return None;
            }
            let call = self
                .cooperative("attention_cooperative", threads)
                .flag("WIDE", is_wide)
                .flag("KEYS_AS_VALUES", matches!(spec.kv_source, KvSource::Keys { .. }))
                .number("ROW_GROUPS", row_groups)
                .number("SHARES", shares)
                .number("POSITION_PARTS", if shares == 1 { 2 } else { 1 })
                .number("KEY_SLICES", head_size / side / key_parts)
                .number("VALUE_SLICES", spec.value_size() / side / shares)
                .number("CACHE_LOADS", (2 * side * head_size / 8).div_ceil(threads))
                .number("SCORE_STEPS", side / 2 / row_lanes)
                .grid(spec.heads, Height::PerTile(row_groups * side));
            Some(call)
        })
    }
}
