//! Which batches a GPU takes, and which kernels run each.

use crate::gpu::kernels::{NARROW_TOKENS, NARROWEST_TOKENS, Tokens};
use crate::gpu::{Extent, Tuning};
use crate::model::Config;
use crate::plan::{
    Capture, GEMV_TOKENS, Guessing, Layout, MAX_CHUNK, MAX_TREE_ROWS, Plan, SHORT_CHUNK, most_tentative_rows,
};
use crate::runner::backend::Work;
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
    /// The programs of GEMMs beside the widest, by their most rows in rising order. They have narrow tiles, or borrow nothing.
    narrow_programs: Vec<usize>,
}

impl Batching {
    pub(super) fn new(config: &Config, plan: &Plan, tuning: &Tuning, capture: Option<Capture>) -> Self {
        if matches!(capture, Some(Capture::Layer | Capture::Residual)) {
            // A tap reads the buffers of GEMMs, even for one row.
            let limits = BatchLimits { segments: 1, sharing: Sharing::Nothing, tentative_rows: 0 };
            return Self { limits, decoded_gemv_rows: 0, prompt_gemv_rows: 0, narrow_programs: Vec::new() };
        }
        let (layout, segments) = (&plan.layout, most_gemv_rows(&plan.layout, plan.pace.segments));
        // Only where a pass costs its cold bytes is a ride with a prompt worth the change in rounding. And GEMMs skip
        // nothing by a sketch, which would change more than that.
        let rides = has_cold_weights(layout) && layout.choices.is_empty();
        let sharing = if rides { Sharing::WithinChunk } else { Sharing::Nothing };
        let prompt_gemv_rows = layout.gemv_rows_of_one_sequence();
        let mut tentative_rows = most_tentative_rows(config, plan.pace.chunk);
        if config.is_recurrent() {
            // Only the GEMVs' programs keep what a commit needs.
            tentative_rows = tentative_rows.min(prompt_gemv_rows);
        }
        let mut narrow_programs = Vec::new();
        // The narrowest also splits attention over the context, which so few rows need with any GEMM.
        if !layout.selects() {
            narrow_programs.push(NARROWEST_TOKENS);
        }
        if tuning.matrix_side > 0 {
            narrow_programs.push(NARROW_TOKENS);
        }
        if !layout.loans.is_empty() {
            narrow_programs.push(SHORT_CHUNK);
        }
        Self {
            limits: BatchLimits { segments, sharing, tentative_rows },
            decoded_gemv_rows: segments,
            prompt_gemv_rows,
            narrow_programs,
        }
    }

    /// The kernels that do some `work` on a batch.
    pub(super) fn tokens_for(&self, work: Work, extent: &Extent) -> Tokens {
        match work {
            Work::Forward => self.forward_tokens(extent),
            Work::Head | Work::HeadOfGiven => Tokens::Outputs(extent.outputs.next_power_of_two().min(GEMV_TOKENS)),
            Work::Commit => Tokens::Few(self.limits.tentative_rows.next_power_of_two()),
        }
    }

    /// The programs that guesses are likely to need, beside those of one token and of a long prompt. Making one takes as long as
    /// many tokens of a model in VRAM, so a reply should not have to.
    pub(super) fn programs_for_guesses(&self, config: &Config, plan: &Plan) -> Vec<(Work, Tokens)> {
        let guessing = &plan.guessing;
        let most_rows = match guessing {
            Guessing { drafter: Some(_), .. } => guessing.rows.unwrap_or(plan.costs.most_rows()),
            // A drafter that has rested catches up on many tokens at once.
            _ if guessing.is_drafter => MAX_TREE_ROWS,
            _ if guessing.looks_up => GEMV_TOKENS,
            _ => 0,
        };
        let mut programs = Vec::new();
        for rows in 1..=most_rows.min(self.limits.tentative_rows) {
            let extent = Extent { outputs: rows, ..Extent::of(rows) };
            let has_branches = guessing.drafter.is_some() && plan.costs.has_branches;
            let works = [
                (Work::Forward, true),
                (Work::Head, has_branches),
                (Work::HeadOfGiven, guessing.has_mtp_head() && rows == 1),
                (Work::Commit, has_branches || (config.is_recurrent() && guessing.is_on())),
            ];
            for (work, _) in works.into_iter().filter(|&(_, is_needed)| is_needed) {
                let program = (work, self.tokens_for(work, &extent));
                if !programs.contains(&program)
                    && (work != Work::Forward || ![Tokens::ONE, WIDEST].contains(&program.1))
                {
                    programs.push(program);
                }
            }
        }
        programs
    }

    fn forward_tokens(&self, extent: &Extent) -> Tokens {
        let rows = extent.tokens();
        let gemv_rows = if rows == extent.segments.len() { self.decoded_gemv_rows } else { self.prompt_gemv_rows };
        if rows <= gemv_rows {
            return Tokens::Few(rows.next_power_of_two());
        }
        self.narrow_programs.iter().find(|&&most| rows <= most).map_or(WIDEST, |&most| Tokens::Many(most))
    }
}
