//! Which batches a GPU takes, and which kernels run each.

use crate::gpu::kernels::{NARROW_TOKENS, Tokens};
use crate::gpu::{Extent, Tuning};
use crate::plan::{Capture, GEMV_TOKENS, Layout, MAX_CHUNK, Plan};
use crate::runner::batch::{BatchLimits, Sharing};

/// GEMMs for a prompt, or for any batch of a capture.
pub(super) const WIDEST: Tokens = Tokens::Many(MAX_CHUNK);

/// The most rows that GEMVs take. It is fewer where each row has lists and sums of its own, or brings its own experts.
pub(super) fn most_gemv_rows(layout: &Layout, segments: usize) -> usize {
    let is_listed = layout.units().any(|units| units.by_neuron);
    let is_routed = layout.moe_layers().next().is_some() && has_cold_weights(layout);
    if is_listed || is_routed { segments.min(GEMV_TOKENS) } else { segments }
}

fn has_cold_weights(layout: &Layout) -> bool {
    layout.cold_places().next().is_some()
}

pub(super) struct Batching {
    pub limits: BatchLimits,
    /// The most rows that GEMVs take if each is of another sequence, and otherwise.
    decoded_gemv_rows: usize,
    prompt_gemv_rows: usize,
    has_narrow_tiles: bool,
}

impl Batching {
    pub(super) fn new(plan: &Plan, tuning: &Tuning, capture: Option<Capture>) -> Self {
        if matches!(capture, Some(Capture::Layer | Capture::Residual)) {
            // A tap reads the buffers of GEMMs, even for one row.
            let limits = BatchLimits { segments: 1, sharing: Sharing::Nothing };
            return Self { limits, decoded_gemv_rows: 0, prompt_gemv_rows: 0, has_narrow_tiles: false };
        }
        let (layout, segments) = (&plan.layout, most_gemv_rows(&plan.layout, plan.pace.segments));
        // Only where a pass costs its cold bytes is a ride with a prompt worth the change in rounding. And GEMMs skip
        // nothing by a sketch, which would change more than that.
        let rides = has_cold_weights(layout) && layout.choices.is_empty();
        // A prompt's row runs every neuron that no ReLU switches off, and GEMVs list those for each row apart.
        let lists_all = layout.units().any(|units| units.by_neuron && !units.activation.is_relu());
        Self {
            limits: BatchLimits { segments, sharing: if rides { Sharing::WithinChunk } else { Sharing::Nothing } },
            decoded_gemv_rows: segments,
            prompt_gemv_rows: if lists_all { 2 } else { GEMV_TOKENS },
            has_narrow_tiles: tuning.matrix_side > 0,
        }
    }

    pub(super) fn tokens_for(&self, extent: &Extent) -> Tokens {
        let rows = extent.tokens();
        let gemv_rows = if rows == extent.segments.len() { self.decoded_gemv_rows } else { self.prompt_gemv_rows };
        if rows <= gemv_rows {
            Tokens::Few(rows.next_power_of_two())
        } else if rows <= NARROW_TOKENS && self.has_narrow_tiles {
            Tokens::Many(NARROW_TOKENS)
        } else {
            WIDEST
        }
    }
}
